"""The `gateway` recipe's agent. It knows OpenAI's client and nothing of Treadle."""

from typing import Any

import openai


def agent(url: str, task: Any, tries: int = 2) -> float:
    """Asks until the reply is one word, and pays less for each time that it had to ask again."""
    messages = [{"role": "user", "content": task.prompt}]
    with openai.OpenAI(base_url=url, api_key="unused") as client:
        for attempt in range(1, tries + 1):
            reply = client.chat.completions.create(model="policy", messages=messages)  # type: ignore[arg-type]
            text = reply.choices[0].message.content or ""
            words = [word.strip(".,!\"'") for word in text.split()]
            if len(words) == 1 or attempt == tries:
                break
            messages += [{"role": "assistant", "content": text}, {"role": "user", "content": "In one word, please."}]
    return (task.answer in words) / max(len(words), 1) / attempt
