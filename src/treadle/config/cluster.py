"""Settings of a cluster."""

from pydantic import Field

from treadle.types.settings import Settings


class ClusterConfig(Settings):
    """Runs the workers as Ray actors. Without this table, everything is in one process."""

    address: str | None = None
    """The Ray cluster to join, as `HOST:PORT` or `auto`. The default is the one that `RAY_ADDRESS` names, as inside a
    Ray job, or else a private one on this machine."""
    learners: int = Field(1, ge=1)
    """Ranks that share the model and each step's tokens. Each takes one GPU, if the cluster has any."""
    samplers: int = Field(1, ge=1)
    """Replicas that sample. Each takes one GPU, or `vllm.tensor_parallel` of them."""
    environments: int = Field(1, ge=1)
    """Processes that play episodes and grade them."""
    share_gpus: bool = False
    """Put the samplers on the learners' GPUs, instead of GPUs of their own."""
    cpus: int = Field(1, ge=1)
    """The CPUs, and so the threads, of each worker."""
    bucket_mb: float = Field(256, gt=0)
    """Weights travel in pieces of this many MiB, or of one tensor if that is larger."""
    restarts: int = Field(3, ge=0)
    """How often a dead worker is replaced. The count starts again when the run gets further."""
    deadline: float = Field(1800, gt=0)
    """Seconds that a worker may take to start, or to answer one call, before it counts as dead."""
