"""Makes a run's sampler and learner: in this process, or on a server."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from treadle.chat import Chat
from treadle.engine.native import NativeSampler
from treadle.learner.local import LocalLearner
from treadle.loop.audit import coarsest
from treadle.loop.config import Config
from treadle.model.loading import load_model
from treadle.remote.connection import Connection
from treadle.remote.learner import RemoteLearner
from treadle.remote.sampler import RemoteSampler
from treadle.types import Learner, Sampler

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Workers:
    sampler: Sampler
    learner: Learner
    dtype: str
    """The coarser of their precisions, which sets the gap to expect."""
    close: Callable[[], None]


def start_workers(config: Config, chat: Chat, *, value_head: bool) -> Workers:
    if config.server is None:
        model = load_model(chat, device=config.device, dtype=config.dtype)
        dtype = str(model.decoder.dtype).removeprefix("torch.")
        log.info("%s on %s in %s.", config.model, model.decoder.device, dtype)
        learner = LocalLearner(model, config.lora, config.learner, seed=config.seed, value_head=value_head)
        sampler = NativeSampler(model, config.engine)
        return Workers(sampler, learner, coarsest(dtype, config.engine.dtype), sampler.close)
    connection = Connection(config.server, config.model)
    try:
        remote = RemoteLearner(connection, config.lora, seed=config.seed, value_head=value_head)
    except BaseException:
        connection.close()
        raise
    log.info("%s at %s in %s.", config.model, connection.url, connection.dtype)
    return Workers(RemoteSampler(connection, chat), remote, connection.dtype, connection.close)
