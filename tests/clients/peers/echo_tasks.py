"""A verifiers taskset. It has its own harness, since the built-in ones install packages when they start."""

import httpx
import verifiers.v1 as vf
from verifiers.v1.runtimes import ProgramResult

__all__ = ["EchoHarness", "EchoTaskset"]


class EchoData(vf.TaskData):
    word: str


class EchoTask(vf.Task[EchoData]):
    @vf.reward(weight=0.5)
    async def says_it(self, trace: vf.Trace) -> float:
        return float(trace.last_reply == self.data.word)


class EchoTaskset(vf.Taskset[EchoTask, vf.TasksetConfig]):
    def load(self):
        return [EchoTask(EchoData(prompt=f"Say {word}", word=word), self.config.task) for word in ("abba", "baba")]


class EchoHarness(vf.Harness[vf.HarnessConfig]):
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data, **_):
        body = {"model": ctx.model, "messages": [{"role": "user", "content": data.prompt}]}
        async with httpx.AsyncClient(headers={"Authorization": f"Bearer {secret}"}, timeout=None) as client:
            response = await client.post(f"{endpoint}/chat/completions", json=body)
        return ProgramResult(int(not response.is_success), "", response.text)
