"""Recognises a prompt that a chat template has already been applied to."""

from treadle.chat.dialect import Dialect
from treadle.chat.template import QUESTION, TAG

OPENING_CHARACTERS = 7
KNOWN_OPENINGS = (
    "<|im_start|>",
    "<|begin_of_text|>",
    "<|start_header_id|>",
    "<|start_of_role|>",
    "<start_of_turn>",
    "<bos><",
    "<s>[INST]",
    "[INST]",
    "[gMASK]",
    "<|system|>",
    "<|user|>",
    "<|start|>",
    "<|turn>",
    "<\N{FULLWIDTH VERTICAL LINE}",
)


def as_rendered(dialect: Dialect, text: str) -> str | None:
    """The text to send, if it holds this template's markup up to where the model writes."""
    before, _, after = dialect.template.prompted.partition(QUESTION)
    # Whether it asks for reasoning or not, it is this template's.
    for marks in dialect.format.marks:
        after = after.partition(marks.start)[0]
        after = after.rstrip().removesuffix(marks.end) if TAG.fullmatch(marks.end) else after
    opening = tuple(filter(None, (*TAG.findall(before), before.strip()[:OPENING_CHARACTERS])))
    header = after.strip()
    if not TAG.search(after) or header not in text:
        return None
    if not text.lstrip().startswith(opening) and not text.rstrip().endswith(header):
        return None
    start = dialect.template.tokenizer.bos_token
    return start + text if start and before.startswith(start) and not text.startswith(start) else text


def looks_rendered(text: str) -> bool:
    """Whether it begins with any well-known template's markup."""
    return text.lstrip().startswith(KNOWN_OPENINGS)
