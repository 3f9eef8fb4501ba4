"""The plain data that every layer speaks. Nothing here imports torch."""

from treadle.types.allowed import Allowed, TokenSet
from treadle.types.protocols import Learner, Queue, Sampler
from treadle.types.routing import Routing, read_routing
from treadle.types.sampling import DEFAULT_ADAPTER, Sample, SamplingParams, derive_seed
from treadle.types.tasks import Grade, Message, Task
from treadle.types.training import AdamStep, Loss, PassResult, Row, Scores, Weights
from treadle.types.trajectory import UNSAMPLED, Status, Trajectory, Turn

__all__ = [
    "DEFAULT_ADAPTER",
    "UNSAMPLED",
    "AdamStep",
    "Allowed",
    "Grade",
    "Learner",
    "Loss",
    "Message",
    "PassResult",
    "Queue",
    "Routing",
    "Row",
    "Sample",
    "Sampler",
    "SamplingParams",
    "Scores",
    "Status",
    "Task",
    "TokenSet",
    "Trajectory",
    "Turn",
    "Weights",
    "derive_seed",
    "read_routing",
]  # fmt: skip
