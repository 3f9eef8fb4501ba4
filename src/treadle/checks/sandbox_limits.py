"""Tries the sandbox's guards from inside, to say which of them this machine's kernel enforces."""

from treadle.sandbox import SandboxConfig, Sandboxes

CONFIG = SandboxConfig(memory_mb=48, disk_mb=1, processes=4)
# Each program prints "free" unless its guard stops it.
PROBES = {
    "seccomp": "import ctypes\nif ctypes.CDLL(None).unshare(0) == 0: print('free')",
    "processes": "import os, time\nfor _ in range(8):\n  if not os.fork(): time.sleep(5); os._exit(0)\nprint('free')",
    # No process maps this memory, so only a control group counts it.
    "memory": "import os\nfor _ in range(96): os.write(os.memfd_create('a'), bytes(2**20))\nprint('free')",
}


async def guards_that_hold() -> dict[str, bool]:
    sandbox = await Sandboxes(CONFIG).open()
    try:
        results = {name: await sandbox.run(["python3", "-c", code]) for name, code in PROBES.items()}
    finally:
        await sandbox.close()
    return {name: "free" not in result.output.splitlines() for name, result in results.items()}
