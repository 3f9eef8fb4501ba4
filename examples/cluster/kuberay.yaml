# Untested. The image has Treadle with its `cluster` extra, and the volume has the project.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: treadle
spec:
  entrypoint: treadle train /shared/run.toml --out /shared/runs/first
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: { disable-usage-stats: "true" }
      template:
        spec:
          containers:
            - { name: head, image: YOUR_IMAGE, volumeMounts: [{ name: shared, mountPath: /shared }] }
          volumes: [{ name: shared, persistentVolumeClaim: { claimName: shared } }]
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: YOUR_IMAGE
                resources: { limits: { nvidia.com/gpu: 8 } }
                volumeMounts: [{ name: shared, mountPath: /shared }]
            volumes: [{ name: shared, persistentVolumeClaim: { claimName: shared } }]
