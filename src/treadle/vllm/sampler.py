"""vLLM as a Sampler."""

import asyncio
import os
import secrets
import shutil
import tempfile
import threading
from collections.abc import Coroutine, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from treadle.chat import Chat
from treadle.errors import TreadleError
from treadle.runtime.threads import LoopThread
from treadle.types import DEFAULT_ADAPTER, Sample, SamplingParams, Weights
from treadle.types.sampling import OnToken, replay_tokens
from treadle.vllm.checks import Expectations
from treadle.vllm.client import VllmClient
from treadle.vllm.config import KEY_VARIABLE, VllmConfig
from treadle.vllm.fleet import Fleet
from treadle.vllm.launch import Launched
from treadle.vllm.replica import OURS
from treadle.vllm.snapshots import WeightCopies
from treadle.vllm.tied_head import is_tied
from treadle.vllm.wire import check_request

T = TypeVar("T")


class VllmSampler:
    """Samples through vLLM servers. Any thread or event loop may call it."""

    def __init__(
        self, chat: Chat, config: VllmConfig, *, lora_rank: int, dtype: str = "auto", deterministic: bool = False
    ) -> None:
        """`lora_rank` is the largest rank that will be sent, or 0 if only whole models will."""
        if not config.enabled:
            raise TreadleError("Sampling through vLLM needs vllm.urls or vllm.launch.")
        self.chat = chat
        self._loop = LoopThread("vllm")
        self._updating = threading.Lock()
        self._launched: Launched | None = None
        self._closed = False
        with ExitStack() as stack:
            folder = _make_folder(config)
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            self._snapshots = WeightCopies(chat, folder, lora_rank)
            expectations = Expectations(chat, config, lora_rank, dtype, deterministic)
            urls = config.urls
            key = os.environ.get(KEY_VARIABLE)
            if config.launch:
                self._launched = Launched(
                    chat, config, folder, lora_rank=lora_rank, dtype=dtype, deterministic=deterministic
                )
                stack.callback(self._launched.close)
                self._snapshots.with_head = self._launched.untied is not None
                urls, key = (self._launched.url,), self._launched.key
            clients = [VllmClient(url, key, config.control_seconds) for url in urls]
            self._fleet = Fleet(chat, clients, expectations, config.request_seconds)
            stack.callback(self._loop.close)
            stack.callback(lambda: self._loop.submit(self._fleet.close()).result())
            self._submit(self._fleet.start()).result()
            self._cleanup = stack.pop_all()
        exact = all(replica.facts.dtype == "float32" for replica in self._fleet.replicas)
        self.dtype = "float32" if exact else "bfloat16"
        """The coarsest precision among the servers."""

    async def sample(
        self, prompt: Sequence[int], params: SamplingParams, *, on_token: OnToken | None = None, scope: str = ""
    ) -> list[Sample]:
        tokens = [int(token) for token in prompt]
        check_request(self.chat, tokens, params)
        try:
            samples = await asyncio.wrap_future(self._submit(self._fleet.sample(tokens, params, scope)))
        except asyncio.CancelledError:
            caller = asyncio.current_task()
            if self._closed and caller and not caller.cancelling():
                raise TreadleError("The sampler was closed.") from None
            raise
        replay_tokens(samples, on_token)
        return samples

    def update_weights(self, weights: Weights) -> None:
        """Sends weights to the servers. A whole model counts from the next token, an adapter from the next request."""
        with self._updating:
            facts = [replica.facts for replica in self._fleet.replicas]
            at_risk = weights.lora_alpha is None and not self._snapshots.with_head and any(f.on_cpu for f in facts)
            if at_risk and is_tied(self.chat.model):
                raise TreadleError(
                    "On a CPU, vLLM would keep this model's old tied head. Train with LoRA, or set vllm.launch."
                )
            dtypes, by_nccl = {each.dtype for each in facts}, [each.nccl for each in facts]
            dtype = getattr(torch, dtypes.pop()) if len(dtypes) == 1 else torch.float32
            snapshot = self._snapshots.take(weights, dtype, on_disk=not all(by_nccl), in_memory=any(by_nccl))
            publish = self._fleet.publish_model if weights.lora_alpha is None else self._fleet.publish_adapter
            self._submit(publish(weights.adapter, snapshot)).result()

    def weight_excerpts(self, adapter: str = DEFAULT_ADAPTER) -> list[dict[str, Tensor]]:
        """Excerpts of the copy that vLLM loaded, since it hands no weights back."""
        copy = self._submit(self._fleet.in_use(adapter)).result()
        return [copy.excerpts if copy else {}]

    def remove_adapter(self, name: str) -> None:
        """Unloads an adapter. Answers under way finish with it."""
        self._submit(self._fleet.remove_adapter(name)).result()

    def version(self, adapter: str = DEFAULT_ADAPTER) -> int:
        return self._fleet.versions.get(adapter, 0)

    def release_memory(self) -> None:
        self._submit(self._fleet.sleep()).result()

    def healthy(self) -> bool:
        """Whether any server can serve now."""
        return not self._closed and self._submit(self._fleet.healthy()).result()

    def close(self) -> None:
        self._closed = True
        self._cleanup.close()

    def _submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if self._closed:
            work.close()
            raise TreadleError("The sampler is closed.")
        return self._loop.submit(self._explained(work))

    async def _explained(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return await work
        except TreadleError as error:
            if self._closed:
                raise TreadleError("The sampler was closed.") from error
            if self._launched and isinstance(error.__cause__, ConnectionError):
                raise TreadleError(f"{error} {self._launched.log_tail()}") from error
            raise


def _make_folder(config: VllmConfig) -> Path:
    """Makes the folder for weights. A temporary one is private; other accounts may read one that a user chose."""
    parent = Path(config.weights_folder or tempfile.gettempdir()).expanduser().absolute()
    folder = parent / f"{OURS}{secrets.token_hex(6)}"
    try:
        folder.mkdir(0o777 if config.weights_folder and not config.launch else 0o700, parents=True)
    except OSError as error:
        raise TreadleError(f"vllm.weights_folder cannot be written: {error}") from error
    return folder
