"""The simulated card itself: what it refuses, what it counts, and that it leaves torch as it was."""

import threading

import pytest
import torch
from simulated_card import simulate


@pytest.fixture
def card():
    with simulate() as card:
        yield card


def ones(*shape, device="cuda"):
    return torch.ones(shape, device=device)


def captured(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph


REFUSED = {
    "a sum with the host's tensor": (lambda: ones(2) + torch.ones(2), "found cuda and cpu"),
    "a sum across cards": (lambda: ones(2) + ones(2, device="cuda:1"), "two cards"),
    "the host's tensor indexed from the card": (lambda: torch.ones(2)[ones(1).long()], "found cuda and cpu"),
    "numpy": (lambda: ones(2).numpy(), "can't convert"),
    "pinning": (lambda: ones(2).pin_memory(), "can be pinned"),
    "a product of integers": (lambda: ones(2, 2).long() @ ones(2, 2).long(), "for integers"),
    "the host's generator": (lambda: torch.rand(2, device="cuda", generator=torch.Generator()), "generator"),
    "item in a capture": (lambda: captured(lambda: ones(1).item()), "capturing"),
    "tolist in a capture": (lambda: captured(lambda: ones(1).tolist()), "capturing"),
    "a mask as an index in a capture": (lambda: captured(lambda: ones(2)[ones(2) > 0]), "capturing"),
    "an upload in a capture": (lambda: captured(lambda: torch.tensor([1], device="cuda")), "capturing"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_refuses_what_cuda_refuses(card, name):
    act, words = REFUSED[name]
    with pytest.raises((RuntimeError, TypeError), match=words):
        act()
    assert len(card.take_faults()) == 1


def test_it_allows_what_cuda_allows(card):
    result = (ones(3) * torch.tensor(2.0))[torch.tensor([0, 2])]
    assert (result.device, result.cpu().device) == (torch.device("cuda:0"), torch.device("cpu"))
    assert result.tolist() == [2, 2]


def test_a_fault_that_is_swallowed_on_another_thread_still_fails_the_test():
    def swallow():
        with pytest.raises(RuntimeError):
            ones(2) + torch.ones(2)

    with pytest.raises(AssertionError, match="rules were broken"), simulate():
        thread = threading.Thread(target=swallow)
        thread.start()
        thread.join()


def test_a_capture_changes_nothing_and_each_replay_does(card):
    total = ones(1)
    graph = captured(lambda: total.add_(total * 2))
    assert total.item() == 1
    graph.replay()
    graph.replay()
    assert total.item() == 9


def test_a_copy_to_the_host_arrives_only_when_it_is_waited_for(card):
    first, event = ones(1).to("cpu", non_blocking=True), torch.cuda.Event()
    event.record()
    second = ones(1).to("cpu", non_blocking=True)
    assert first.isnan() and second.isnan()
    event.synchronize()
    assert first == 1 and second.isnan()
    torch.cuda.synchronize()
    assert second == 1


def test_it_counts_launches_reads_and_replays(card):
    x = ones(4)
    with card.counting() as counts:
        graph = captured(lambda: x.copy_(x.view(2, 2).exp().flatten()))
        graph.replay()
        (x + torch.ones(4).cuda()).tolist()
    assert counts.names == {"graph": 1, "upload": 1, "aten.add": 1}
    assert (counts.launches, counts.reads, counts.waits, counts.replays, counts.replayed) == (3, 1, 2, 1, 2)
    assert counts.graphs == [{"aten.exp": 1, "aten.copy_": 1}]


def test_new_memory_holds_nan_and_runs_out(card):
    block = torch.empty(1024, device="cuda")
    assert block.isnan().all()
    assert torch.cuda.memory_allocated() == 4096
    card.allocated += card.model.memory - 4096
    with pytest.raises(torch.OutOfMemoryError):
        ones(1)
    del block
    assert ones(1) == 1


def test_torch_is_as_it_was_afterwards():
    before = dict(vars(torch.Tensor)), torch.zeros, torch.cuda.device_count()
    with simulate():
        left = ones(2)
    assert (dict(vars(torch.Tensor)), torch.zeros, torch.cuda.device_count()) == before
    assert (left + torch.ones(2)).is_cpu
