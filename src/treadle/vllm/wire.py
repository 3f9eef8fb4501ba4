"""A request as vLLM's token endpoint takes it, and its reply as Samples."""

import base64
import hashlib
import io
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from treadle.chat import Chat
from treadle.errors import BadGrammar, Diverged, TreadleError
from treadle.types import Sample, SamplingParams, derive_seed
from treadle.types.sampling import TopLogprobs

GENERATE = "/inference/v1/generate"
FLOOR = -9999.0
"""vLLM's stand-in for a log-prob that is not finite."""
LEAST_TEMPERATURE = 0.01


def check_request(chat: Chat, prompt: list[int], params: SamplingParams) -> None:
    if params.images:
        raise TreadleError("Treadle does not send images to vLLM. Remove [vllm] to train on images.")
    if params.constrained or params.prompt_allowed:
        raise BadGrammar(
            "A schema, a pattern, choices or a required tool needs Treadle's own sampler, and this is vLLM."
        )
    if params.report_kept:
        raise TreadleError("vLLM does not say which tokens top_k and top_p kept.")
    chat.check_prompt(prompt)
    if 0 < params.temperature < LEAST_TEMPERATURE:
        raise TreadleError(f"vLLM would raise a temperature of {params.temperature} to 0.01. Use that, or 0.")
    chat.check_routes(params.prompt_routes, len(prompt))


def request_body(
    chat: Chat, model: str, prompt: list[int], params: SamplingParams, *, scope: str = "", banned: Iterable[int] = ()
) -> dict[str, Any]:
    assert params.seed is not None
    sampling = {
        "n": params.n,
        # vLLM gives choice i the seed + i, and every turn would start its stream afresh.
        "seed": (derive_seed(params.seed, len(prompt)) >> 1) + params.first_index,
        "max_tokens": max(params.max_tokens, 1),
        "temperature": params.temperature,
        "top_k": params.top_k if params.top_k < chat.vocab_size else 0,
        "top_p": params.top_p,
        "ignore_eos": True,
        "stop_token_ids": list(chat.stop_ids if params.stop_ids is None else params.stop_ids),
        "detokenize": bool(params.stop),
        # The drawn token takes one of the places, even if it is not among the likeliest.
        "logprobs": params.top_logprobs + 1 if params.top_logprobs else 0,
    }
    if params.stop:
        sampling |= {"stop": list(params.stop), "skip_special_tokens": False, "spaces_between_special_tokens": False}
    if params.prompt_logprobs:
        sampling["prompt_logprobs"] = params.prompt_top_logprobs
    if bias := dict.fromkeys(map(str, banned), -1e9):
        sampling["logit_bias"] = bias
    salt = {"cache_salt": hashlib.sha256(scope.encode(errors="replace")).hexdigest()} if scope else {}
    return {"model": model, "token_ids": prompt, "sampling_params": sampling, **salt}


def read_sample(
    chat: Chat, prompt: list[int], params: SamplingParams, reply: dict[str, Any], choice: Any, versions: list[int]
) -> Sample:
    drawn = choice["token_ids"]
    tokens = drawn[: params.max_tokens]
    # Speculative decoding can write several tokens past a stop string.
    while choice["stop_reason"] in params.stop and any(stop in chat.decode(tokens[:-1]) for stop in params.stop):
        tokens = tokens[:-1]
    entries = choice["logprobs"]["content"][: len(tokens)]
    if [entry["token_id"] for entry in entries] != tokens or len(versions) != len(drawn):
        raise TreadleError("vLLM's log-probs or weight versions do not line up with its tokens.")
    if any(entry["logprob"] <= FLOOR for entry in entries):
        raise Diverged("The logits are not finite, as after training at too high a rate.")
    tops = [
        _likeliest(chat, ((top["token_id"], top["logprob"]) for top in entry["top_logprobs"]), params.top_logprobs)
        for entry in (entries if params.top_logprobs else ())
    ]
    scores = [math.nan]
    prompt_tops: list[TopLogprobs] = [[]]
    if params.prompt_logprobs:
        for token, row in zip(prompt[1:], reply["prompt_logprobs"][1:], strict=True):
            scores.append(row[str(token)]["logprob"])
            pairs = ((int(other), entry["logprob"]) for other, entry in row.items())
            prompt_tops.append(_likeliest(chat, pairs, params.prompt_top_logprobs))
    return Sample(
        tokens=tokens,
        logprobs=[entry["logprob"] for entry in entries],
        versions=versions[: len(tokens)],
        finish="stop" if tokens and choice["finish_reason"] == "stop" else "length",
        prompt_logprobs=scores if params.prompt_logprobs else None,
        top_logprobs=tops if params.top_logprobs else None,
        prompt_top_logprobs=prompt_tops if params.prompt_top_logprobs else None,
        routes=_routes(chat, choice.get("routed_experts"), len(prompt) + len(tokens), params.prompt_routes),
        cached_tokens=(reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
    )


def _likeliest(chat: Chat, pairs: Iterable[tuple[int, float]], count: int) -> TopLogprobs:
    possible = [(token, logprob) for token, logprob in pairs if logprob > FLOOR and token < chat.vocab_size]
    return sorted(possible, key=lambda pair: -pair[1])[:count]


def _routes(chat: Chat, encoded: str | None, tokens: int, earlier: np.ndarray | None) -> np.ndarray | None:
    if encoded is None or chat.routing is None:
        return None
    routes = np.load(io.BytesIO(base64.b64decode(encoded)), allow_pickle=False)[: tokens - 1]
    if fault := chat.routing.fault(routes, tokens):
        raise TreadleError(f"vLLM's routes do not fit the model: {fault}.")
    routes = routes.astype(chat.routing.dtype)
    if earlier is not None:  # vLLM cannot be made to reuse them, but the earlier turns were drawn with these.
        routes[: len(earlier)] = earlier[: len(routes)]
    return routes
