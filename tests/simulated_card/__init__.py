"""A simulated CUDA card, on which all of Treadle runs with `device = "cuda"` on a machine that has none.

    from simulated_card import simulate

    def test_sampling(tiny_folder):
        with simulate("H100") as card:
            model = treadle.load_model(tiny_folder, device="cuda")
            ...
            with card.counting() as counts:
                ...
            assert counts.reads == 1 and counts.launches < 100

Make and use whatever is on the card inside the block: outside it, torch is as it was. `Counts` says what is counted.
The share of tokens that graphs drew is `engine/in_graphs`, in a run's metrics or in `sampler_usage(sampler)`. Triton's
kernels run in its interpreter, so keep to a few rows and tokens, or pass `triton=False`.

Tensors stay in the CPU's memory, each tagged as the host's or a card's. CUDA's rules hold on every thread:

- An operator's tensors are on one device, and a kernel gets no pointer to the host.
- A capture neither waits for the card nor changes anything. A replay runs no Python, and its memory must still exist.
- New memory holds NaN, and so does a copy to the host that nobody has waited for.
- Memory runs out.

A broken rule raises, as on a card. Treadle survives some such errors by falling back, so leaving the block raises
again, unless the test has called `card.take_faults()`.

There is one stream, and no NCCL. Rounding is the CPU's, and nothing here says how long a card would take.
"""

from simulated_card.card import Counts, SimulatedCard
from simulated_card.installing import simulate

__all__ = ["Counts", "SimulatedCard", "simulate"]
