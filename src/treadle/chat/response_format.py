"""How a model's reply is laid out. So far that is where its reasoning lies; `tool_calls` reads the calls after it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ResponseFormat:
    reasoning_start: str = "<think>"
    reasoning_end: str = "</think>"

    def opened_by(self, prompt_end: str) -> str:
        """What a template has written of the model's turn that changes its meaning."""
        return self.reasoning_start if prompt_end.rstrip().endswith(self.reasoning_start) else ""

    def after_reasoning(self, text: str) -> int:
        """Where the reasoning that a reply begins with ends."""
        if not text.lstrip().startswith(self.reasoning_start):
            return 0
        end = text.find(self.reasoning_end)
        return len(text) if end < 0 else end + len(self.reasoning_end)

    def without_reasoning(self, text: str) -> str:
        """The opening tag may have been part of the prompt."""
        return text.rpartition(self.reasoning_end)[2].partition(self.reasoning_start)[0]


DEFAULT_FORMAT = ResponseFormat()
