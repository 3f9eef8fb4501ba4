"""The Sampler that asks a server."""

from collections.abc import Sequence

import safetensors.torch
from torch import Tensor

from treadle.chat import Chat
from treadle.client.connection import Connection
from treadle.client.learner import RemoteTensors
from treadle.client.wire import Draw, Publish
from treadle.errors import TreadleError, suggest
from treadle.types import DEFAULT_ADAPTER, Sample, SamplingParams, Weights


class RemoteSampler:
    def __init__(self, connection: Connection, chat: Chat | None = None) -> None:
        """The tokenizer is loaded here, by the model's name."""
        self._connection = connection
        self.chat = chat or Chat(connection.model)
        self._snapshots: dict[str | None, str | None] = {None: None, DEFAULT_ADAPTER: None}
        self._versions: dict[str, int] = {}

    async def sample(self, prompt: Sequence[int], params: SamplingParams) -> list[Sample]:
        adapter = params.adapter
        if adapter not in self._snapshots:
            hint = suggest(str(adapter), filter(None, self._snapshots))
            raise TreadleError(f"No weights were published as {adapter!r}. {hint}")
        request = Draw(snapshot=self._snapshots[adapter], prompt=list(prompt), params=params)
        samples = await self._connection.call_async("sample", request, list[Sample])
        if params.constrained and any(sample.tokens and sample.allowed is None for sample in samples):
            raise TreadleError("The server did not say which tokens the constraint allowed. Upgrade its Treadle.")
        return samples

    def update_weights(self, weights: Weights) -> None:
        if weights.lora_alpha is None:
            raise TreadleError("A server shares its model among its users, so it takes only LoRA adapters.")
        request = Publish(
            into=self._snapshots.get(weights.adapter), version=weights.version, lora_alpha=weights.lora_alpha
        )
        if isinstance(weights.tensors, RemoteTensors) and weights.tensors.connection is self._connection:
            request.policy = weights.tensors.policy
        else:
            request.tensors = safetensors.torch.save({name: x.contiguous() for name, x in weights.tensors.items()})
        self._snapshots[weights.adapter] = self._connection.call("publish", request, str)
        self._versions[weights.adapter] = weights.version

    def weight_excerpts(self, adapter: str = DEFAULT_ADAPTER) -> list[dict[str, Tensor]]:
        snapshot = self._snapshots.get(adapter)
        if snapshot is None:
            return [{}]
        held = self._connection.call(f"snapshots/{snapshot}/excerpts", None, list[bytes])
        return [safetensors.torch.load(excerpts) for excerpts in held]

    def version(self, adapter: str = DEFAULT_ADAPTER) -> int:
        return self._versions.get(adapter, 0)

    def release_memory(self) -> None:
        """Does nothing, since the server looks after its own memory."""

    def close(self) -> None:
        """Does nothing, since the connection is its owner's to close."""
