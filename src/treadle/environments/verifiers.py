"""verifiers environments. They run in their own Python, behind a bridge, and reach the model through the gateway."""

import httpx

from treadle.errors import TreadleError
from treadle.types import Task

COLUMN = "verifiers_task"


def check_bridge(bridge: str) -> None:
    try:
        httpx.get(f"{bridge.rstrip('/')}/health", timeout=60).raise_for_status()
    except httpx.HTTPError as error:
        raise TreadleError(f"environment.verifiers: no bridge answers at {bridge}: {error}") from error


async def play_over_bridge(url: str, task: Task, bridge: str) -> float:
    if COLUMN not in task.columns:
        raise TreadleError(f"the row has no {COLUMN}. Write the rows with the bridge's `rows` command")
    async with httpx.AsyncClient(timeout=None) as client:
        response = await client.post(f"{bridge.rstrip('/')}/run", json={"url": url, "task": task.columns[COLUMN]})
    if not response.is_success:
        raise TreadleError(response.text[:2000])
    return response.json()["reward"]
