"""Learns from a template how its model marks reasoning."""

from dataclasses import dataclass, replace

from treadle.chat.messages import REASONING_KEYS, make_call
from treadle.chat.response_format import KNOWN_MARKS, THINK, Marks
from treadle.chat.template import ANSWER, ANSWERED, ASKED, TAG, Template, mark, shared_start
from treadle.types import Message

THOUGHT = mark("thought")
AS_PART = "part"


@dataclass(frozen=True)
class ReasoningForm:
    marks: Marks | None
    """None if the model is not known to reason."""
    key: str | None = None
    """Where the template takes reasoning: under this key of a message, or `AS_PART` of its content."""
    before: str = "\n"
    after: str = "\n"
    """The white space inside the marks."""
    gap: str = "\n\n"
    """The white space between reasoning and the answer."""

    def given(self, message: Message, reasoning: str) -> Message:
        """The message with its reasoning where the template takes it, or else in its text."""
        if self.key == AS_PART:
            parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": message["content"]}]
            return message | {"content": parts}
        if self.key:
            return message | {self.key: reasoning}
        return message | {"content": self.written(reasoning) + message["content"]}

    def written(self, reasoning: str) -> str:
        marks = self.marks or THINK
        return f"{marks.start}{self.before}{reasoning}{self.after}{marks.end}{self.gap}"


def learn_reasoning(template: Template) -> ReasoningForm:
    plain = template.tried([ASKED, ANSWERED])
    calling = {"role": "assistant", "content": "", "tool_calls": [make_call("call00000", "f", {})]}
    key = None
    for candidate in filter(template.mentions, REASONING_KEYS):
        for place in (candidate, AS_PART) if candidate == "thinking" else (candidate,):
            shown = template.tried([ASKED, ReasoningForm(None, place).given(ANSWERED, THOUGHT)])
            if "'thinking'" in shown or '"thinking"' in shown:  # It has printed the list of parts as text.
                continue
            if form := _read(template, shown, plain):
                return replace(form, key=place)
        if not key and THOUGHT in template.tried([ASKED, calling | {candidate: THOUGHT}]):
            key = candidate  # Some show reasoning only beside calls.
    marks = _named_marks(template, plain)
    return ReasoningForm(marks, key, gap="" if key else "\n\n")


def _read(template: Template, shown: str, plain: str) -> ReasoningForm | None:
    """The form of reasoning, from a rendered reply that has some and one that has none."""
    head, found, rest = shown.partition(THOUGHT)
    between, answered, _ = rest.partition(ANSWER)
    tags = list(TAG.finditer(head))
    if not (found and answered and between.strip()):
        return None
    start = head[shared_start(template.prompted, head) :]
    if not start.strip():  # The prompt has written it.
        start = head[tags[-1].start() :] if tags else head.rstrip().rpartition("\n")[2]
    lead = plain.partition(ANSWER)[0].removeprefix(template.prompted).strip()
    answer_start = lead if lead != between.strip() and between.rstrip().endswith(lead) else ""
    end = between.rstrip().removesuffix(answer_start)
    return ReasoningForm(
        Marks(start.strip(), end.strip(), answer_start),
        before=head[len(head.rstrip()) :],
        after=between[: -len(between.lstrip())],
        gap="" if answer_start else between[len(between.rstrip()) :],
    )


def _named_marks(template: Template, plain: str) -> Marks | None:
    """The marks that the source or the tokenizer names, for a template that never writes reasoning."""
    tokens = template.tokenizer.get_added_vocab()
    for is_named in (template.mentions, tokens.__contains__):
        for marks in KNOWN_MARKS:
            if is_named(marks.start) or is_named(marks.end):
                return marks
    opened = template.prompted[shared_start(template.prompted, plain) :].strip()
    if ANSWER in plain and TAG.fullmatch(opened):  # The prompt opens a tag that an answer alone does not have.
        return Marks(opened, f"{opened[0]}/{opened[1:]}")
    return None
