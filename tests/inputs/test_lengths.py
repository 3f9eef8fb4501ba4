import random

import pytest

from treadle import Chat, Task, TreadleError
from treadle.inputs import lengths


@pytest.fixture
def tasks(monkeypatch):
    monkeypatch.setattr(lengths, "ALL_MEASURED", 100)
    monkeypatch.setattr(lengths, "SAMPLED", 20)
    draw = random.Random(0)

    def prompt():
        text = "".join(draw.choices(["the ", "é", "7", "語"], k=draw.choice([3, 10, 20, 30] * 20 + [400])))
        turns = [{"role": role, "content": text} for role in ("user", "assistant", "user")]
        return draw.choice([text, turns[:1], turns])

    return [Task(prompt(), row=row, where=f"row {row}") for row in range(2000)]


def test_a_large_set_keeps_exactly_the_rows_that_fit_without_tokenizing_most(tasks, tiny_folder, monkeypatch):
    chat, calls = Chat(tiny_folder), []
    exact = [len(chat.encode(task.prompt)) for task in tasks]
    limit, encode = sorted(exact)[-12], chat.encode
    monkeypatch.setattr(chat, "encode", lambda *arguments: calls.append(1) or encode(*arguments))
    kept, found = lengths.fitting(tasks, chat, limit, "", skip=True)
    assert [task.row for task in kept] == [row for row, length in enumerate(exact) if length <= limit] != [*range(2000)]
    assert max(found) == limit and len(calls) < 150
    first = next(row for row, length in enumerate(exact) if length > limit)
    with pytest.raises(TreadleError, match=f"row {first}: the prompt is {exact[first]} tokens"):
        lengths.fitting(tasks, chat, limit, "", skip=False)
