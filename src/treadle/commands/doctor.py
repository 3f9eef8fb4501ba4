"""`treadle doctor`."""

import sys
from dataclasses import asdict
from json import dumps

from treadle.monitor.terminal import plain

JSON_FORMAT = 1


def doctor(*, json: bool = False, device: str = "auto") -> None:
    """Check this machine, and say what will be slow and how to mend it. It exits with 0 if training can run.

    Parameters
    ----------
    json
        Print one JSON object, with `can_train` and the `checks`.
    device
        `cpu`, `mps`, `cuda` or `cuda:N`. The default is the one that a run would take.
    """
    from treadle.checks.doctor import examine

    checks = []
    told = {""}
    for check in examine(device):
        checks.append(check)
        if not json:
            remedy = "" if check.remedy in told else f"\n{'':33}{check.remedy}"
            told.add(check.remedy)
            print(plain(f"{check.status:7} {check.name:24} {check.detail}{remedy}").plain, flush=True)
    can_train = all(check.status != "broken" for check in checks)
    if json:
        print(dumps({"format": JSON_FORMAT, "can_train": can_train, "checks": [*map(asdict, checks)]}, indent=2))
    else:
        slowly = ", but not at full speed" if any(check.status == "slow" for check in checks) else ""
        print(f"\nTraining can run{slowly}." if can_train else "\nTraining cannot run.")
    if not can_train:
        sys.exit(1)
