import gzip
import json

import pytest

from treadle.data import load_tasks, read_rows
from treadle.data.rows import MAX_DEPTH, MAX_ROW_SIZE
from treadle.errors import TreadleError

PAIRS = [("Café, or tea?", "007"), ('Say "hi";\ntwice', "")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
BODY = '"Café, or tea?"{0}007{1}\n"Say ""hi"";\ntwice"{0}{1}\n'
CSV = "question,answer\n" + BODY.format(",", "")
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def pairs(source, **options):
    return [(task.prompt, task.answer) for task in load_tasks(source, **options)]


@pytest.mark.parametrize(("name", "text"), [("a.csv", CSV), ("a.jsonl", JSONL)], ids=["csv", "jsonl"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_read_alike(write, name, text, encoding, line_end):
    path = write(name, text.replace("\n", line_end).encode(encoding))
    assert pairs(path, encoding="cp1252") == PAIRS
    if encoding != "cp1252":
        assert pairs(path) == PAIRS


@pytest.mark.parametrize(
    ("word", "code_page"), [("Łódź", "cp1250"), ("Café", "cp1252"), ("Привет", "cp1251"), ("表示", "shift_jis")]
)
def test_a_code_page_is_refused_until_it_is_named(write, command, word, code_page):
    path = write("a.csv", f"prompt,answer\nplain,1\n{word},2\n".encode(code_page))
    with pytest.raises(TreadleError, match=r"a.csv, line 3: .* data\.encoding"):
        load_tasks(path)
    assert json.loads(command("data", path, "--encoding", code_page)[1].splitlines()[1])["prompt"] == word


def test_an_encoding_that_is_unknown_or_does_not_fit_is_refused(write):
    with pytest.raises(TreadleError, match="'ansi-ish' is no encoding"):
        load_tasks(write("a.csv", "prompt\na\n"), encoding="ansi-ish")
    with pytest.raises(TreadleError, match="line 2: the bytes are not valid CP1252"):
        load_tasks(write("a.csv", b"prompt\n\x81\n"), encoding="cp1252")


SAME_ROWS = {
    "semicolons.csv": "question;answer\n" + BODY.format(";", ""),
    "tabs.tsv": "question\tanswer\n" + BODY.format("\t", ""),
    "commas.tsv": CSV,
    "declared.csv": "sep=:\nquestion:answer\n" + BODY.format(":", ""),
    "title.csv": "Question,\n,\n" + CSV,
    "comments.csv": "# Exported on Monday, at noon, by Ada\n\n" + CSV,
    "blank-rows.csv": "\n" + CSV.replace("007\n", "007\n\n  \n") + ",\n,\n",
    "HEADERS.CSV": " QUESTION , Answer \n" + BODY.format(",", ""),
    "padded.csv": "question, answer\n" + BODY.format(", ", ""),
    "empty-columns.csv": "question,answer,,\n" + BODY.format(",", ",,"),
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": 1, "tags": ["a"], "data": ROWS}),
    "lines.json": JSONL,
    "indented.jsonl": "\n\n".join(json.dumps(row, indent=2) for row in ROWS),
    "joined.jsonl": JSONL.replace("\n", "\n\ufeff"),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_layouts_read_alike(write, name):
    assert pairs(write(name, SAME_ROWS[name])) == PAIRS


def test_rows_know_the_line_where_they_start(write):
    csv, jsonl = write("a.csv", 'Title\n\nprompt,n\n"a\nb",1\n\nc,2'), write("a.jsonl", '\n{"a": "\u2028"}\n\n{"a": 2}')
    assert [(row.index, row.where) for row in read_rows(csv)] == [(0, f"{csv}, line 4"), (1, f"{csv}, line 7")]
    assert [row.where for row in read_rows(jsonl)] == [f"{jsonl}, line 2", f"{jsonl}, line 4"]


def test_cells_are_kept_as_written(write):
    (row,) = read_rows(write("a.csv", ",prompt,answer\n0,  indented; text , 1.50\n"))
    assert row.values == {"column 1": "0", "prompt": "  indented; text ", "answer": " 1.50"}


def test_a_single_column_is_not_split(write):
    assert pairs(write("a.csv", "prompt\na;b\nquestion\n")) == [("a;b", ""), ("question", "")]


def test_a_chosen_column_finds_the_header_below_a_title(write):
    assert pairs(write("a.csv", "Quiz\n\nFrage;Nr\nWo?;1\n"), prompt_column="frage") == [("Wo?", "")]


def test_a_row_of_totals_is_refused_until_a_slice_says_what_it_is(write):
    path = write("a.csv", "prompt,points\na,1\nTotal,1\n")
    with pytest.raises(TreadleError, match="line 3 looks like a row of totals"):
        load_tasks(path)
    assert [len(load_tasks(path + ending)) for ending in ("@[:-1]", "@[:]")] == [1, 2]


def test_one_chat_in_a_json_file_is_a_row_and_not_a_wrapper(write):
    chat = [{"role": "user", "content": "hi"}]
    assert pairs(write("a.json", [{"messages": chat}])) == [(chat, "")]


BAD_FILES = {
    "empty.jsonl": ("", "has no rows"),
    "empty.json": ("[]", "has no rows"),
    "empty.csv": (" \n,\n", "has no rows"),
    "header.csv": ("prompt,answer", "has no rows"),
    "broken.jsonl": ('{"prompt": "a"}\n{"prompt": "b"\n{"prompt": "c"}', "line 2: not valid JSON"),
    "scalar.jsonl": ('{"prompt": "a"}\n"b"', "line 2: a row must be an object"),
    "keys.json": ('[{"prompt": "a"}, {"prompt": "b", "x": {"k": 1, "k": 2}}]', "row 2: the key 'k' appears twice"),
    "splits.json": ('{"train": [{"prompt": "a"}], "test": [{"prompt": "b"}]}', r"several lists of rows \(train, test"),
    "surrogate.jsonl": ('{"prompt": "a \\ud83d"}', "line 1: the text holds a lone surrogate"),
    "digits.jsonl": ('{"prompt": "a", "answer": ' + "9" * 5000 + "}", "line 1: a number has too many digits"),
    "abyss.jsonl": ('{"prompt": ' + "[" * 100_000, "line 1: the row nests"),
    "long.csv": ("prompt,answer\na,b\nc,d,e\n", r"line 3: the row has 3 cell\(s\)"),
    "short.csv": ("prompt,answer\na\n", r"line 2: the row has 1 cell\(s\)"),
    "spill.csv": ("prompt,answer,\na, b,c\n", r"line 2: the row has 3 cell\(s\)"),
    "quote.csv": ('prompt,answer\n"a,b\nc,d\n', "line 2: a quoted cell does not end"),
    "twice.csv": ("prompt,x,x\na,b,c\n", "line 1: two columns are named 'x'"),
    "case.csv": ("prompt,Prompt\na,b\n", "'prompt' and 'Prompt' have the same name"),
    "joined.csv": ("prompt,answer\na,b\nprompt,answer\n", "line 3: the header appears again"),
    "separator.csv": ("prompt;x,answer\na;b,c\n", "could be separated by ',' or by ';'"),
    "data-is-no-header.csv": ("text,kind\nhello,question\nbye,x\n", "found no prompt among"),
    "nul.jsonl": (b'{"prompt": "a"}\n{"prompt": "\0"}', "line 2: found a NUL byte"),
    "cyrillic.csv": (b"prompt\n" + "Привет".encode("cp1251"), "line 2: the bytes are not valid UTF-8"),
    "mixed.csv": ("prompt\né\n".encode() + "é\n".encode("cp1252"), "line 3: the bytes are not valid UTF-8"),
    "book.xlsx": (b"PK\x03\x04", "CSV UTF-8"),
    "book.csv": (b"PK\x03\x04", "Excel workbook"),
    "pointer.jsonl": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-9], "not a whole gzip file"),
    "fake.parquet": (JSONL, "cannot be read as Parquet"),
    "notes.txt": ("a", "not in a known format"),
    "tasks.py": ("", "tasks.py:function"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_files_are_named_with_the_cause(write, name):
    content, message = BAD_FILES[name]
    with pytest.raises(TreadleError, match=message) as error:
        load_tasks(write(name, content))
    assert name in str(error.value)


def test_the_depth_limit_is_exact(write):
    def nested(levels):
        return write("a.jsonl", '{"x": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}")

    assert len(read_rows(nested(MAX_DEPTH))) == 1
    with pytest.raises(TreadleError, match=f"limit of {MAX_DEPTH} levels"):
        read_rows(nested(MAX_DEPTH + 1))


@pytest.mark.parametrize(("name", "form"), [("a.csv", "prompt\n%s"), ("a.jsonl", '{"prompt": "%s"}')])
def test_rows_may_be_large_but_have_a_limit(write, name, form):
    assert len(load_tasks(write(name, form % ("x" * 1_000_000)))[0].prompt) == 1_000_000
    with pytest.raises(TreadleError, match="larger than the limit"):
        load_tasks(write(name, form % ("x" * (MAX_ROW_SIZE + 1))))
