"""What a server is, and whether that is what the learner assumes."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from treadle.chat import Chat
from treadle.errors import TreadleError
from treadle.runtime.hub import model_folder, read_json, weight_files
from treadle.types import SamplingParams
from treadle.types.sampling import TopLogprobs
from treadle.vllm.client import VllmClient
from treadle.vllm.config import VllmConfig
from treadle.vllm.wire import GENERATE, read_sample, request_body

log = logging.getLogger(__name__)

PROBE = "A treadle turns the wheel, and 17 spools of thread become 3 yards of cloth."
PROBE_TOKENS = 32
FINE_GAP = 2e-3
"""The mean difference in log-prob that rounding explains, with float32 on both sides."""
COARSE_GAP = 0.15
"""The same in any lower precision."""
FLOAT32_BYTES = 2**31
"""Larger checkpoints are scored in their own precision."""
MOST_BANNED = 1024


@dataclass(frozen=True)
class Facts:
    """What a vLLM server says about its own settings."""

    model: str
    source: str
    """The folder or hub id that it was started from."""
    dtype: str
    context: int
    batch: int
    sleeps: bool
    nccl: bool
    on_cpu: bool
    scores_alone: bool
    """A CPU server with LoRA crashes if it scores a prompt in a batch with anything else."""
    greedy_only: bool
    """Speculative decoding on a CPU divides the logits by uninitialised memory in place of the temperature."""
    banned: range
    """Head rows that are not tokens, if the server can be told to leave them out."""


class Expectations:
    """What a run needs of a vLLM server, and the checks of it."""

    def __init__(self, chat: Chat, config: VllmConfig, lora_rank: int, dtype: str, deterministic: bool) -> None:
        self._chat = chat
        self._config = config
        self._lora_rank = lora_rank
        self._dtype = dtype
        self._deterministic = deterministic
        self._probe = [token for token in chat.encode_text(PROBE) if token < chat.vocab_size][:PROBE_TOKENS]
        # A launched server reads the very files that the learner does.
        self._reference = _score_here(chat, self._probe) if config.urls and config.check_weights else None

    async def read_facts(self, client: VllmClient) -> Facts:
        try:
            return await self._read_facts(client)
        except (KeyError, TypeError) as error:
            raise TreadleError(f"{client.url} does not describe itself as vLLM 0.32 does: {error!r}") from error

    async def _read_facts(self, client: VllmClient) -> Facts:
        card = (await client.get("/v1/models"))["data"][0]  # Adapters come after the model.
        info = await client.get("/server_info?config_format=json")
        settings, chat = info["vllm_config"], self._chat
        model = settings["model_config"]
        lora = settings["lora_config"] or {}
        dtype = model["dtype"].removeprefix("torch.")
        on_cpu = settings["device_config"]["device"] == "cpu"
        offers_nccl = (settings["weight_transfer_config"] or {}).get("backend") == "nccl"
        needs = {
            "--logprobs-mode processed_logprobs": model["logprobs_mode"] == "processed_logprobs",
            f"--dtype {self._dtype}": self._dtype in ("auto", dtype),
            f"--enable-lora, and --max-lora-rank {self._lora_rank} or more": (
                lora.get("max_lora_rank", 0) >= self._lora_rank
            ),
            "--no-enable-chunked-prefill": not (on_cpu and settings["scheduler_config"].get("enable_chunked_prefill")),
            "no --lora-target-modules": not (self._lora_rank and lora.get("target_modules")),
            "VLLM_BATCH_INVARIANT=1": not self._deterministic or info["vllm_env"].get("VLLM_BATCH_INVARIANT"),
            """--weight-transfer-config '{"backend": "nccl"}'""": offers_nccl or self._config.transfer != "nccl",
        }
        if unmet := [flag for flag, met in needs.items() if not met]:
            raise TreadleError(f"vLLM at {client.url} is not set up for this run. Start it with {'; '.join(unmet)}.")
        shape = read_json(model_folder(chat.model) / "config.json")
        banned = range(chat.vocab_size, (shape | shape.get("text_config", {})).get("vocab_size", 0))
        if banned and (settings["speculative_config"] or len(banned) > MOST_BANNED):
            log.warning(
                f"vLLM at {client.url} cannot leave out the {len(banned)} head rows that are not tokens. "
                "An answer with one is drawn again, and their share of the softmax shows in gap/mean_abs."
            )
            banned = range(0)
        wants_nccl = self._config.transfer == "nccl" or (self._config.transfer == "auto" and torch.cuda.is_available())
        return Facts(
            model=card["id"],
            source=card["root"],
            dtype=dtype,
            context=min(card["max_model_len"], chat.context),
            batch=settings["scheduler_config"]["max_num_seqs"],
            sleeps=model["enable_sleep_mode"],
            nccl=offers_nccl and wants_nccl,
            on_cpu=on_cpu,
            scores_alone=bool(lora) and on_cpu,
            greedy_only=bool(settings["speculative_config"]) and on_cpu,
            banned=banned,
        )

    async def check_behaviour(self, client: VllmClient, facts: Facts) -> None:
        """Checks a server's log-probs against the temperature and our own. It must hold the untrained model."""
        warm, cold = [await self._draw(client, facts, temperature) for temperature in (1.0, 0.5)]
        wide, narrow = (top[0][1] - top[-1][1] for top in (cold, warm))
        if abs(wide - 2 * narrow) > 0.25 * wide + 1e-3:
            raise TreadleError(
                f"The log-probs of vLLM at {client.url} do not follow the temperature. "
                "Start it with --logprobs-mode processed_logprobs."
            )
        if self._reference is not None:
            expected, exact = self._reference
            gap = np.mean([abs(logprob - expected[token]) for token, logprob in warm])
            if not gap <= (FINE_GAP if exact and facts.dtype == "float32" else COARSE_GAP):
                raise TreadleError(
                    f"vLLM at {client.url} serves {facts.source}, whose log-probs differ from those of "
                    f"{self._chat.model} by {gap:.2g} a token. Start it on the same weights."
                )

    async def _draw(self, client: VllmClient, facts: Facts, temperature: float) -> TopLogprobs:
        params = SamplingParams(max_tokens=1, temperature=temperature, seed=0, top_logprobs=8)
        body = request_body(self._chat, facts.model, self._probe, params)
        reply = await client.post(GENERATE, body)
        sample = read_sample(self._chat, self._probe, params, reply, reply["choices"][0], [0])
        assert sample.top_logprobs
        return sample.top_logprobs[0]


def _score_here(chat: Chat, tokens: list[int]) -> tuple[np.ndarray, bool]:
    """The next token's log-probs over every head row, and whether they are in float32."""
    import transformers

    folder = model_folder(chat.model, weights=True)
    exact = sum(path.stat().st_size for path in weight_files(folder)) <= FLOAT32_BYTES
    loader: Any = transformers.AutoModelForImageTextToText if chat.has_vision else transformers.AutoModelForCausalLM
    try:
        model = loader.from_pretrained(folder, dtype=torch.float32 if exact else "auto", trust_remote_code=False)
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([tokens])).logits[0, -1].float()
    except Exception as error:  # Each architecture fails in its own way.
        raise TreadleError(
            f"{chat.model} cannot be run here to compare it with vLLM's: {error} Set vllm.check_weights = false."
        ) from error
    return logits.log_softmax(-1).numpy(), exact
