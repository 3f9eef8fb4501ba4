import subprocess
import sys
from collections import Counter

import pytest

# In a process of its own, since some modules import Ray or fla, which later tests must not find imported.
LIST_CLASSES = """
import importlib, inspect, pkgutil, treadle
for _, name, _ in pkgutil.walk_packages(treadle.__path__, "treadle."):
    if name != "treadle.__main__":
        members = inspect.getmembers(importlib.import_module(name), inspect.isclass)
        print(*{member.__name__ for _, member in members if member.__module__ == name})
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="The GPU kernels import Triton.")
def test_every_module_imports_and_a_type_name_has_one_meaning():
    names = subprocess.run([sys.executable, "-c", LIST_CLASSES], stdout=subprocess.PIPE, text=True, check=True).stdout
    counts = Counter(name for name in names.split() if not name.startswith("_"))
    assert len(counts) > 100
    assert [name for name, count in counts.items() if count > 1] == []
