"""The two sides of a model's turn, as text: what it should write, and what the template writes after it."""

import re

from treadle.chat.call_syntaxes import ToolCall
from treadle.chat.dialect import Dialect
from treadle.chat.messages import REASONING, Tools, arguments_of, is_broken, make_call, plain_messages, results_after
from treadle.chat.probes.calls import LAST_ARGUMENTS, TOOLS, VALUE
from treadle.chat.template import ASKED, shared_start
from treadle.chat.tool_calls import parse_calls
from treadle.errors import TreadleError
from treadle.types import Message

_SAID = "..."


def after_turn(dialect: Dialect, history: list[Message], turn: str, observation: list[Message], tools: Tools) -> str:
    """What follows the text `turn`, up to where the model writes again. `history` is what came before the turn.

    The turn is rendered as a mark, since a template would not write it back as it was sampled.
    """
    messages = plain_messages([*history, {"role": "assistant", "content": turn}, *observation])
    for at, message in enumerate(messages[: len(history) + 1]):
        if message["role"] == "assistant":
            messages[at] = _stand_in(dialect, message, results_after(messages, at), marked=at == len(history))
    calling = "tool_calls" in messages[len(history)]
    text = dialect.render(plain_messages(messages), tools or (TOOLS if calling else None), prompt_model=True)
    _, found, rest = text.rpartition(VALUE)
    end = re.match(dialect.calls.after_value if calling and dialect.calls else "", rest)
    if not found or end is None:
        raise TreadleError("The chat template leaves out the model's earlier turns, or rewrites their calls.")
    return rest[end.end() :]


def reply_text(dialect: Dialect, prompt: str, whole: str, reply: Message) -> str:
    """What the model should write after `prompt`. `whole` is the chat as rendered with its `reply`."""
    apart = dialect.reasoning_apart(reply) if dialect.reasoning.marks else reply
    reasoning = apart.get(REASONING, "").strip()
    text = whole[len(prompt) :]
    opened = dialect.format.opened_by(prompt)
    marks = dialect.format.marks[0]
    if whole.startswith(prompt) and text.strip() and reasoning in text and (not opened or marks.end in text):
        return text

    # The template drops reasoning, or prompts with something that it does not write into the history.
    if reasoning and dialect.reasoning.marks is None:
        raise TreadleError(
            f"the chat template has no place for reasoning, and a reply has {REASONING}. Remove it, or put it in the "
            "reply's text, as <think>...</think>."
        )
    if reasoning and prompt.rstrip().endswith(marks.end):
        raise TreadleError(
            "a reply has reasoning, but the chat template prompts the model not to reason. Remove it, or switch "
            "reasoning on in chat.options, as with enable_thinking = true."
        )
    thought = dialect.reasoning.written(reasoning) if reasoning or opened else ""
    if opened:
        thought = thought.removeprefix(marks.start + dialect.reasoning.before)
    return thought + _answer_alone(dialect, {key: value for key, value in apart.items() if key != REASONING})


def _answer_alone(dialect: Dialect, reply: Message) -> str:
    tools = TOOLS if "tool_calls" in reply else None
    prompt = dialect.write([ASKED], tools, prompt_model=True)
    whole = dialect.write([ASKED, reply], tools, prompt_model=False)
    shared = shared_start(prompt, whole)
    marks = dialect.format.marks[0]
    text = whole[shared:]
    if prompt[shared:].replace(marks.start, "").replace(marks.end, "").strip() or not text.strip():
        raise TreadleError(
            "the chat template does not write a reply as a continuation of its prompt, so the model could never "
            "sample it. Set chat.options or chat.template."
        )
    empty, found, rest = text.partition(marks.end)
    return rest.lstrip() if found and not empty.replace(marks.start, "").strip() else text


def _stand_in(dialect: Dialect, turn: Message, results: list[Message], *, marked: bool) -> Message:
    """A turn with a call for each of its results, and without its text, which could make a template raise."""
    if not (results and dialect.calls):
        return {"role": "assistant", "content": VALUE if marked else _SAID}
    calls = [
        ToolCall(call["function"]["name"], {} if is_broken(call) else arguments_of(call))
        for call in turn.get("tool_calls", ())
    ]
    calls = calls or parse_calls(str(turn["content"]), None, dialect.format).calls
    calls += [ToolCall("tool", {})] * len(results)  # A malformed call has a result too.
    made = [
        make_call(
            result.get("tool_call_id") or f"r{at:08d}",
            result.get("name") or call.name,
            LAST_ARGUMENTS if marked else call.arguments,
        )
        for at, (result, call) in enumerate(zip(results, calls, strict=False))
    ]
    return {"role": "assistant", "content": "", "tool_calls": made if dialect.calls.several else made[:1]}
