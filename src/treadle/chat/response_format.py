"""How a model's reply is laid out: where its reasoning and its answer lie, and how it writes calls."""

from dataclasses import dataclass

from treadle.chat.call_syntaxes import SYNTAXES, Syntax
from treadle.errors import TreadleError


@dataclass(frozen=True)
class Marks:
    """What stands around reasoning, and for some models around the answer too."""

    start: str
    end: str
    answer_start: str = ""
    answer_end: str = ""

    def split(self, text: str) -> tuple[str, str]:
        """The reasoning and the answer. The opening mark may have been part of the prompt."""
        reasoning, _, answer = text.rpartition(self.end)
        answer, _, unclosed = answer.partition(self.start)
        if self.answer_start and answer.lstrip().startswith(self.answer_start):
            answer = answer.lstrip().removeprefix(self.answer_start)
        if self.answer_end and answer.rstrip().endswith(self.answer_end):
            answer = answer.rstrip().removesuffix(self.answer_end)
        return reasoning.lstrip().removeprefix(self.start) + unclosed, answer


THINK = Marks("<think>", "</think>")
KNOWN_MARKS = (
    THINK,
    Marks("[THINK]", "[/THINK]"),
    Marks("<|channel>thought", "<channel|>"),
    Marks("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"),
    Marks("<seed:think>", "</seed:think>"),
    Marks("<|START_THINKING|>", "<|END_THINKING|>", "<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    Marks("◁think▷", "◁/think▷"),
)
"""For text whose model is not known, and for templates that never show reasoning."""


@dataclass(frozen=True)
class ResponseFormat:
    marks: tuple[Marks, ...] = KNOWN_MARKS
    syntaxes: tuple[Syntax, ...] = SYNTAXES
    unreadable_call: str = ""
    """A call as the model's template writes it, if no syntax reads that."""

    def opened_by(self, prompt_end: str) -> str:
        """What a template has written of the model's turn that changes its meaning."""
        return next((marks.start for marks in self.marks if prompt_end.rstrip().endswith(marks.start)), "")

    def after_reasoning(self, text: str) -> int:
        """Where the reasoning that a reply begins with ends."""
        for marks in self.marks:
            if text.lstrip().startswith(marks.start):
                end = text.find(marks.end)
                return len(text) if end < 0 else end + len(marks.end)
        return 0

    def without_reasoning(self, text: str) -> str:
        for marks in self.marks:
            text = marks.split(text)[1]
        return text

    def check_calls(self) -> None:
        if self.unreadable_call:
            raise TreadleError(
                "The chat template writes tool calls in a form that Treadle cannot read back, so no tool would run: "
                f"{self.unreadable_call!r:.200}. Set chat.template to one that writes a call as a name and JSON."
            )


ANY_FORMAT = ResponseFormat()
