import ast
from collections import Counter
from pathlib import Path

import treadle


def test_a_type_name_has_one_meaning():
    trees = [ast.parse(path.read_text()) for path in Path(treadle.__file__).parent.rglob("*.py")]
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert len(names) > 100 and [name for name, count in names.items() if count > 1 and name[0] != "_"] == []
