"""Large updates that are tried before a run, since vLLM ignores one to a layer that it calls by another name."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from treadle.errors import ProofFailed
from treadle.protocols import SharedSampler
from treadle.runtime.threads import run_to_end
from treadle.types import SamplingParams, Weights
from treadle.vllm.checks import PROBE, PROBE_TOKENS

NAME = "probe"
NOISE_MARGIN = 3
LEAST_CHANGE = 1e-5


def prove_adapter(sampler: SharedSampler, adapter: Weights) -> None:
    """Checks that a large adapter update to the first layer of each kind changes the next token's log-probs."""
    chance = torch.Generator().manual_seed(0)

    def logprobs(tensors: Mapping[str, Tensor], size: float) -> Tensor:
        drawn = {name: torch.randn(each.shape, generator=chance) * size for name, each in tensors.items()}
        scaled = {name: each * each.shape[-1] ** -0.5 for name, each in drawn.items()}
        sampler.update_weights(replace(adapter, tensors=scaled, adapter=NAME))
        return _top_logprobs(sampler, NAME)

    kinds = _first_of_each_kind(adapter.tensors)
    base, again = (logprobs(next(iter(kinds.values())), 0.0) for _ in range(2))
    least = NOISE_MARGIN * (base - again).abs().max() + LEAST_CHANGE
    ignored = [kind for kind, tensors in kinds.items() if (logprobs(tensors, 1.0) - base).abs().max() <= least]
    sampler.remove_adapter(NAME)
    if ignored:
        raise ProofFailed(
            f"vLLM ignores an adapter on this model's {', '.join(ignored)}. "
            "Set lora.targets to groups without them, such as mlp or attention alone, or remove [vllm]."
        )


def prove_model(sampler: SharedSampler, model: Weights) -> None:
    """Checks that a whole model with one tensor upset changes them too. The caller then publishes the real one."""
    base, again = (_top_logprobs(sampler, model.adapter) for _ in range(2))
    sampler.update_weights(replace(model, tensors=_Upset(model.tensors)))
    least = NOISE_MARGIN * (base - again).abs().max() + LEAST_CHANGE
    if (_top_logprobs(sampler, model.adapter) - base).abs().max() <= least:
        raise ProofFailed("vLLM accepts new weights, but samples as before. Train with LoRA, or remove [vllm].")


class _Upset(Mapping[str, Tensor]):
    """A model's tensors with the first, the embedding, negated and upside down. It reads one at a time."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._first = next(iter(tensors))

    def __getitem__(self, name: str) -> Tensor:
        tensor = self._tensors[name]
        return tensor.cpu().flip(0).neg_() if name == self._first else tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def _top_logprobs(sampler: SharedSampler, adapter: str) -> Tensor:
    prompt = [token for token in sampler.chat.encode_text(PROBE) if token < sampler.chat.vocab_size][:PROBE_TOKENS]
    params = SamplingParams(max_tokens=1, seed=0, top_logprobs=8, adapter=adapter)
    (top,) = run_to_end(sampler.sample(prompt, params))[0].top_logprobs or [[]]
    return torch.tensor([logprob for _, logprob in top])


def _first_of_each_kind(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    modules: dict[str, list[str]] = defaultdict(list)
    for name in tensors:
        modules[name.rpartition(".lora_")[0].removesuffix(".base_layer")].append(name)
    firsts = {re.split(r"\.\d+\.", module)[-1]: names for module, names in reversed(modules.items())}
    return {kind: {name: tensors[name] for name in names} for kind, names in firsts.items()}
