#!/usr/bin/env bash
# Untested. `sbatch slurm.sh run.toml` starts Ray on each node of the job, and trains on it.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
set -euo pipefail
RAY_AUTH_TOKEN=$(openssl rand -hex 32)
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun --nodes=1 --ntasks=1 --nodelist="$head" ray start --head --port=6379 --disable-usage-stats --block &
sleep 20
others=$((SLURM_JOB_NUM_NODES - 1))
srun --nodes="$others" --ntasks="$others" --exclude="$head" ray start --address="$head:6379" --block &
sleep 20
treadle train "$@" --cluster.address "$head:6379"
