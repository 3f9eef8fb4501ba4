"""Which of a run's evaluations was the best."""

from collections.abc import Sequence
from statistics import fmean

from treadle.config.run import Config
from treadle.monitor.metrics import Metrics


def too_many_failures(failures: float, episodes: float, max_failures: float) -> bool:
    return failures > 0 and failures / episodes > max_failures


def has_score(config: Config, line: Metrics, name: str) -> bool:
    """Whether a line of metrics measures this set. Earlier releases logged a score however many episodes had failed."""
    measure = "score" if config.grades_evaluations else "loss"
    failures, episodes = line.get(f"eval/{name}/failures", 0), line.get(f"eval/{name}/episodes", 1)
    logged = line.get(f"eval/{name}/{measure}") is not None
    return logged and not too_many_failures(failures, episodes, config.eval.max_failures)


def deciding_sets(config: Config) -> list[str]:
    return [config.checkpoint.best] if config.checkpoint.best else [*config.data.eval]


def merits(config: Config, lines: Sequence[Metrics]) -> dict[int, float]:
    """By step: the score on the set of `checkpoint.best`, or the mean of all sets'. A loss counts as its negative."""
    sets = deciding_sets(config)
    measure, sign = ("score", 1) if config.grades_evaluations else ("loss", -1)
    keys = [f"eval/{name}/{measure}" for name in sets]
    scored = [line for line in lines if keys and all(has_score(config, line, name) for name in sets)]
    return {int(line["step"]): sign * fmean(line[key] for key in keys) for line in scored}


def best_of(by_step: dict[int, float], steps: Sequence[int]) -> int | None:
    """The earliest of those with the highest merit."""
    return max(sorted(step for step in steps if step in by_step), key=by_step.__getitem__, default=None)


def reason_to_stop(config: Config, lines: Sequence[Metrics]) -> str | None:
    by_step, stop_at, patience = merits(config, lines), config.eval.stop_at, config.eval.patience
    if (best := best_of(by_step, [*by_step])) is None:
        return None
    if stop_at is not None and by_step[best] >= (stop_at if config.grades_evaluations else -stop_at):
        return f"the evaluation of step {best} has reached eval.stop_at = {stop_at:g}"
    if patience and sum(step > best for step in by_step) >= patience:
        return f"{patience} evaluations have not bettered that of step {best} (eval.patience)"
    return None
