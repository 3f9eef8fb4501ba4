"""`treadle replay`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from treadle.config.flags import Overrides, parse_overrides
from treadle.errors import TreadleError
from treadle.monitor.metrics import Metrics

if TYPE_CHECKING:
    from treadle.loop.replay import Replay

WORST_ROWS = 5
CONTEXT_TOKENS = 6


def replay(run: str, /, *overrides: Overrides, step: int, accept_changes: bool = False) -> None:
    """Run a stored step through the learner alone, for debugging. The run is left as it is.

    Parameters
    ----------
    run
        A run folder.
    overrides
        `device`, `dtype`, and keys of `[algorithm]`, `[optimizer]` and `[learner]`, which hold for this step alone.
    step
        The step, counted from 1. It may be the one in which the run crashed.
    accept_changes
        Replay even though the base model, the teacher or your own loss has changed since the run.
    """
    from treadle.loop.replay import OVERRIDABLE, before_step
    from treadle.run.folder import RunFolder

    if step < 1:
        raise TreadleError(f"--step is {step}, but training steps count from 1.")
    folder = RunFolder(run)
    with before_step(folder, step, parse_overrides(overrides, OVERRIDABLE), accept_changes) as ready:
        if not ready.config.algorithm.supervised:
            print(*_worst_gaps(ready), sep="\n", end="\n\n", flush=True)  # First, since the step may crash again.
        replayed = ready.run()
    recorded = next((line for line in folder.metrics.read() if line["step"] == step and "time/step" in line), None)
    print(*_comparison(step, replayed, recorded), sep="\n")


def _worst_gaps(ready: Replay) -> Iterator[str]:
    import numpy as np

    from treadle.loop.update import score

    scored, _ = score(ready.learner, {index: t for index, t in enumerate(ready.trajectories) if t.mask.any()})
    rows = []
    for index, (logprobs, _) in scored.items():
        t = ready.trajectories[index]
        gaps = np.where(t.mask, np.nan_to_num(abs(logprobs - t.logprobs), nan=np.inf, posinf=np.inf), 0)
        rows.append((gaps.max(), gaps[t.mask].mean(), int(gaps.argmax()), t, logprobs))
    worst = sorted((row for row in rows if row[0]), key=lambda row: -row[0])[:WORST_ROWS]
    if not worst:
        yield f"The learner's log-probs equal the sampler's in all {len(rows)} rows."
        return
    yield f"Of {len(rows)} rows, these have the largest gaps between the sampler's log-probs and the learner's:"
    for largest, mean, at, t, logprobs in worst:
        before = ready.chat.decode(t.tokens[max(0, at - CONTEXT_TOKENS) : at].tolist())
        token = ready.chat.decode([int(t.tokens[at])])
        yield f"  group {t.group!r}, episode {t.episode}, row {t.row}: {largest:.2g} at most, {mean:.2g} on average"
        yield (
            f"    token {at}, {token!r} after {before!r}: sampler {t.logprobs[at]:.7g} (version {t.versions[at]}), "
            f"learner {logprobs[at]:.7g}"
        )


def _comparison(step: int, replayed: Metrics, recorded: Metrics | None) -> Iterator[str]:
    def shown(value: float | None) -> str:
        return f"{'-' if value is None else format(value, '.8g'):>16}"

    width = max(map(len, replayed))
    differing = 0
    yield f"{f'Step {step}':{width}}{'recorded':>16}{'replayed':>16}{'difference':>16}"
    for key, value in replayed.items():
        then = (recorded or {}).get(key)
        same = then == value or (then is None and not math.isfinite(value))
        if not same:
            differing += 1
        yield f"{key:{width}}{shown(then)}{shown(value)}{'' if same or then is None else f'{value - then:>16.2g}'}"
    if recorded is None:
        yield f"Step {step} ended before it was logged, so there is nothing to compare with."
    else:
        yield f"{differing} of {len(replayed)} figures differ." if differing else "Every figure is exactly as recorded."
