"""The head over only the allowed tokens, against the whole head with a mask."""

import numpy as np
import pytest
import tiny
import torch

import treadle
from treadle import LoraConfig
from treadle.model import allowed
from treadle.model.decoder import Decoder
from treadle.model.head_products import gathered_product
from treadle.model.lora import Adapter
from treadle.types import TokenSet

SMALL = [TokenSet.of([3, 9, 259]), TokenSet.of([9, 40]), TokenSet.of([9])]
MIXED = [SMALL[0], None, TokenSet.of(range(5, 200)), SMALL[1], SMALL[2], None]
MODELS = {
    "fast": {},
    "plain": {"plain": True},
    "bit-exact": {"deterministic": True},
    "int8": {"quantize": "int8"},
    "transformers": {"backend": "transformers"},
}


@pytest.fixture(scope="module")
def capped_folder(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("capped"), "gemma3_text", final_logit_softcapping=3.0)


@pytest.fixture(params=MODELS)
def decoder(request, capped_folder, monkeypatch):
    monkeypatch.setattr(allowed, "MOST_GATHERED", 8)
    decoder = treadle.load_model(capped_folder, device="cpu", **MODELS[request.param]).decoder
    assert isinstance(decoder, Decoder) == (request.param != "transformers")
    return decoder


def head_adapter(decoder):
    adapter = Adapter.fresh(decoder, LoraConfig(rank=2, targets=("lm_head",)), 0)
    for factor in adapter.parameters():
        factor.normal_(0, 0.3).requires_grad_()
    return adapter


def outside(sets):
    return torch.tensor(np.array([~(each or TokenSet.of(range(tiny.VOCAB))).mask(tiny.VOCAB) for each in sets]))


@torch.no_grad()
def test_logits_are_the_whole_heads(decoder):
    hidden = torch.randn(len(MIXED), 32, generator=torch.Generator().manual_seed(0))
    for adapters in ((), [(slice(2, 4), head_adapter(decoder).for_sampling(decoder))]):
        expected = decoder.logits(hidden, adapters).masked_fill(outside(MIXED), -torch.inf)
        tolerance = 0 if decoder.ops.exact else 1e-5
        got = allowed.allowed_logits(decoder, hidden, adapters, MIXED)
        torch.testing.assert_close(got, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("sets", [SMALL, MIXED], ids=["small", "mixed"])
def test_logprobs_and_gradients_are_the_whole_heads(decoder, sets):
    hidden = torch.randn(len(sets), 32, generator=torch.Generator().manual_seed(0), requires_grad=True)
    adapter, targets = head_adapter(decoder), torch.full((len(sets),), 9)
    leaves = [hidden, *adapter.parameters()]
    got = allowed.allowed_logprobs(decoder, hidden, targets, torch.full((len(sets),), 0.7), adapter.updates, sets)
    logits = decoder.logits(hidden, [(slice(None), adapter.updates)]) * decoder.arch.logit_scale / 0.7
    whole = logits.masked_fill(outside(sets), -1e9).log_softmax(-1)
    expected = whole[:, 9], -(whole.exp() * whole).sum(-1)
    torch.testing.assert_close(got, expected, atol=1e-5, rtol=0)
    gradients = [torch.autograd.grad(sum(scores).sum(), leaves) for scores in (got, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_small_sets_never_reach_the_whole_head(tiny_model, monkeypatch):
    monkeypatch.setattr(tiny_model.decoder, "logits", None)
    logits = allowed.allowed_logits(tiny_model.decoder, torch.randn(3, 32), (), SMALL)
    assert torch.equal(logits.isneginf(), outside(SMALL))


def test_a_rows_gathered_logits_do_not_depend_on_its_batch():
    generator = torch.Generator().manual_seed(0)
    hidden, rows = torch.randn(40, 576, generator=generator), torch.randn(128, 576, generator=generator)
    together = gathered_product(hidden, torch.arange(128), rows, None, ())
    assert torch.equal(gathered_product(hidden[:1], torch.arange(64), rows[:64], None, ()), together[:1, :64])
