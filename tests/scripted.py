"""A sampler that says what a test tells it to."""

from treadle import Sample


class Scripted:
    """`replies` is a list that is said in order, or a function of the prompt's text."""

    def __init__(self, chat, replies):
        self.chat, self.exchanges = chat, []
        self._reply = replies if callable(replies) else lambda prompt: replies[len(self.exchanges)]

    async def sample(self, prompt, params):
        # One token a character, which is not how the tokenizer would write "ab": text that is tokenized again shows.
        tokens = [token for c in self._reply(self.chat.decode(prompt)) for token in self.chat.encode_text(c)]
        tokens.append(self.chat.stop_ids[-1])
        self.exchanges.append([*prompt, *tokens])
        return [Sample(tokens=tokens, logprobs=[-1.0] * len(tokens), versions=[0] * len(tokens), finish="stop")]
