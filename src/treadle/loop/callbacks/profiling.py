"""`treadle train --profile`: a Chrome trace of one step, and where that step's time went."""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
from torch.profiler import profile, record_function

from treadle.config.run import Config
from treadle.loop.stopwatch import Stopwatch
from treadle.monitor.terminal import say
from treadle.run.folder import RunFolder
from treadle.runtime.device import on_device_thread

log = logging.getLogger(__name__)

UNSTEADY_STEPS = 2
"""The first steps compile kernels, capture graphs and grow the caches."""
SHOWN = 10
NAME_CHARACTERS = 80
MICROSECONDS = 1e6
PHASES = {"rollout": "rollout", "train": "training", "publish": "publishing"}


class Event(msgspec.Struct, gc=False):
    cat: str = ""
    name: str = ""
    tid: int | str = 0
    ts: float = 0.0
    dur: float = 0.0


class Trace(msgspec.Struct, rename="camel"):
    trace_events: list[Event]


class Profiler(Stopwatch):
    """A stopwatch that traces one step. torch records only the thread that starts it, so that is the device thread."""

    def __init__(self, config: Config, folder: RunFolder, start: int) -> None:
        super().__init__()
        self._config = config
        self._recording = False
        self._done = False
        self._step = min(start + UNSTEADY_STEPS + 1, config.steps)
        self._steady = self._step > start + 1
        self._path = folder.path / f"profile-step-{self._step:06d}.json"

    @contextlib.contextmanager
    def step(self, step: int) -> Iterator[None]:
        with super().step(step), self._recorded() if step == self._step else contextlib.nullcontext():
            yield

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        mark = _on_device(record_function(PHASES[name])) if self._recording else contextlib.nullcontext()
        with mark, super().phase(name):
            yield

    def close(self) -> None:
        if not self._done:
            log.warning("No profile was written, because this start made no whole step %d.", self._step)

    @contextlib.contextmanager
    def _recorded(self) -> Iterator[None]:
        recorder = profile(acc_events=False)
        self._recording = True
        try:
            with _on_device(recorder):
                yield
        finally:
            self._recording = False
        on_device_thread(recorder.export_chrome_trace)(str(self._path))
        self._done = True
        say("\n".join(self._summary()))

    def _summary(self) -> Iterator[str]:
        whole = sum(self._seconds.values())

        def table(title: str, seconds: Iterable[tuple[str, float]]) -> Iterator[str]:
            yield title
            yield from (f"  {each:8.3f} s  {each / whole:4.0%}  {name[:NAME_CHARACTERS]}" for name, each in seconds)

        phases = ((PHASES[name], seconds) for name, seconds in self._seconds.items())
        yield from table(f"Step {self._step} took {whole:.3f} s, somewhat slowed by the profiler:", phases)
        events = read_events(self._path)
        for kind, title in (
            ("cpu_op", "Operators on the CPU, without those that they call"),
            ("kernel", "GPU kernels"),
        ):
            if own := own_seconds(event for event in events if event.cat == kind):
                largest = sorted(own.items(), key=lambda item: -item[1])[:SHOWN]
                yield from table(f"{title}: {sum(own.values()):.3f} s in all. The largest:", largest)
        config = self._config
        others = {"the server": config.server, "the cluster's workers": config.cluster, "vLLM": config.vllm.enabled}
        others["the producers"] = config.queue.source != "local"
        if elsewhere := [name for name, used in others.items() if used]:
            yield f"The trace covers only this process. The work of {' and '.join(elsewhere)} shows as waiting."
        if not self._steady:
            yield "This was the first step since the start, which includes one-off work. Run 3 for a steady one."
        yield f"The trace is {self._path}. Open it in Perfetto or at chrome://tracing."


def read_events(path: Path) -> list[Event]:
    """The events of a trace. torch's own summary makes a Python tree of them, which takes far longer than the step."""
    return msgspec.json.decode(path.read_bytes(), type=Trace, strict=False).trace_events


def own_seconds(events: Iterable[Event]) -> dict[str, float]:
    """The time under each name, less that of the events nested in it."""
    seconds: dict[str, float] = defaultdict(float)
    stacks: dict[int | str, list[Event]] = defaultdict(list)
    for event in sorted(events, key=lambda event: (event.ts, -event.dur)):
        stack = stacks[event.tid]
        while stack and stack[-1].ts + stack[-1].dur <= event.ts + event.dur / 2:  # Its ends are rounded.
            stack.pop()
        if stack:
            seconds[stack[-1].name] -= event.dur / MICROSECONDS
        seconds[event.name] += event.dur / MICROSECONDS
        stack.append(event)
    return dict(seconds)


@contextlib.contextmanager
def _on_device(context: contextlib.AbstractContextManager) -> Iterator[None]:
    on_device_thread(context.__enter__)()
    try:
        yield
    finally:
        on_device_thread(context.__exit__)(None, None, None)
