"""Turns a row's own replies into trajectories for supervised training."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from treadle.chat import Chat, Tools, as_messages
from treadle.chat.images import images_in
from treadle.errors import TreadleError
from treadle.types import UNSAMPLED, Message, Task, Trajectory, Turn

Exchange = tuple[list[int], list[int], tuple[bytes, ...]]
"""The ids that the model would be sent, the ids that it should write, and the images that it would see."""


@dataclass(frozen=True)
class Demonstrator:
    """Each reply trains after exactly the ids that would prompt it, so a template needs no `generation` marks."""

    chat: Chat

    def trajectories(self, task: Task, group: str = "") -> list[Trajectory]:
        """One episode. It has a new part wherever the template rewrites what came before."""
        parts: list[tuple[list[int], tuple[Turn, ...], tuple[bytes, ...]]] = []
        for prompt, reply, images in self._exchanges(task):
            continues = parts and prompt[: len(parts[-1][0])] == parts[-1][0]
            earlier = parts.pop()[1] if continues else ()
            parts.append((prompt + reply, (*earlier, Turn(len(prompt), len(prompt) + len(reply))), images))
        return [
            Trajectory(
                tokens=np.array(tokens),
                mask=_mask(len(tokens), turns),
                logprobs=np.zeros(len(tokens)),
                versions=np.full(len(tokens), UNSAMPLED),
                group=group,
                part=part,
                parts=len(parts),
                turns=turns,
                images=images,
                reward=0.0,
                row=task.row,
                prompt=self.chat.decode(tokens[: turns[0].start]),
                completion=self.chat.answer_text(tokens[turns[0].start :]),
            )
            for part, (tokens, turns, images) in enumerate(parts)
        ]

    def _exchanges(self, task: Task) -> Iterator[Exchange]:
        messages = as_messages(task.prompt)
        if task.answer.strip():
            messages = [*messages, {"role": "assistant", "content": task.answer}]
        replies = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        if not any(messages[at].get("content") or messages[at].get("tool_calls") for at in replies):
            raise TreadleError("it has nothing to train on. Give it an answer or an assistant message.")
        for at in replies:
            if images_in([messages[at]]):
                raise TreadleError("a reply holds an image, which the model cannot write. Move it to a user message.")
            for stop in (self.chat.decode([token]) for token in self.chat.stop_ids):
                if stop in str(messages[at]):
                    raise TreadleError(f"a reply holds the stop token {stop}, where the model would end. Remove it.")
            yield self._turn(messages[: at + 1], task.tools) if self.chat.templated else self._plain(task)

    def _plain(self, task: Task) -> Exchange:
        prompt = self.chat.encode(task.prompt, task.tools)
        answer = self._continuation(prompt, self.chat.encode(f"{task.prompt}{task.answer}"), task.answer)
        end = self.chat.tokenizer.eos_token_id
        return prompt, answer + ([*self.chat.stop_ids[:1]] if end is None else [end]), ()

    def _turn(self, messages: list[Message], tools: Tools) -> Exchange:
        before, whole = self.chat.render(messages[:-1], tools), self.chat.render(messages, tools, prompt_model=False)
        where, text = f"message {len(messages)}", whole[len(before) :]
        if not whole.startswith(before) or not text.strip():
            raise TreadleError(
                f"the chat template does not write {where} as a continuation of its prompt, so the model could never "
                "sample it. Set chat.options or chat.template."
            )
        prompt = self.chat.encode_text(before)
        reply = self._continuation(prompt, self.chat.encode_text(whole), text)
        # What a template puts after the end of a turn is never the model's to write.
        end = next((at + 1 for at, token in enumerate(reply) if token in self.chat.stop_ids), len(reply))
        return prompt, reply[:end], images_in(messages)

    def _continuation(self, prompt: list[int], whole: list[int], text: str) -> list[int]:
        """Encoded alone, text may gain a leading space. That is needed only where a token would span the join."""
        return whole[len(prompt) :] if whole[: len(prompt)] == prompt else self.chat.encode_text(text)


def _mask(length: int, turns: Sequence[Turn]) -> np.ndarray:
    mask = np.zeros(length, np.bool_)
    for turn in turns:
        mask[turn.start : turn.end] = True
    return mask
