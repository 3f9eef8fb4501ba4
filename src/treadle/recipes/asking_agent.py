"""The `gateway` recipe's agent. It knows OpenAI's client and nothing of Treadle."""

from typing import Any

import openai


def agent(url: str, task: Any, tries: int = 2) -> float:
    """Asks until the reply is one word. The reward is the share of its words that are the answer, over all replies."""
    messages: list[Any] = [{"role": "user", "content": task.prompt}]
    shares = []
    with openai.OpenAI(base_url=url, api_key="unused") as client:
        for _ in range(tries):
            text = client.chat.completions.create(model="policy", messages=messages).choices[0].message.content or ""
            words = [word.strip(".,!\"'") for word in text.split()]
            shares.append((task.answer in words) / max(len(words), 1))
            if len(words) == 1:
                break
            messages += [{"role": "assistant", "content": text}, {"role": "user", "content": "Give only the city."}]
    return sum(shares) / len(shares)
