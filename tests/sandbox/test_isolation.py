import asyncio
import os
import platform
import socket
import subprocess
import sys
import time
import uuid
from contextlib import closing
from pathlib import Path

import pytest

from treadle.checks.sandbox_limits import guards_that_hold
from treadle.errors import ToolError
from treadle.sandbox import Sandboxes, Workspace, cgroups, seccomp


def use(pool, *calls):
    """The replies to calls, each a tool's name and its arguments, in one workspace."""

    async def run():
        workspace, replies = Workspace(pool), []
        try:
            for tool, *arguments in calls:
                try:
                    replies.append(await getattr(workspace, tool)(*arguments))
                except ToolError as error:
                    replies.append(f"Error: {error}")
        finally:
            await workspace.close()
        return replies

    return asyncio.run(run())


def running(word):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [path] * path.read_bytes().startswith(word.encode())
        except OSError:
            continue
    return found


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("kind", ["bubblewrap", "unsafe"])
def test_the_shell_keeps_its_state_through_an_exit_and_a_timeout(kind, bubblewrap):
    first = "mkdir 'a b'; cd 'a b'; x='1 $2'; export Y=2; z=(3 4); f() { echo five; }; IFS=,; exit 7"
    show = 'basename "$PWD"; echo "$x" ${z[1]}; printenv Y; f'
    replies = use(bubblewrap(use=kind, seconds=2), ("shell", first), ("shell", "cd /; sleep 60"), ("shell", show))
    assert replies == ["[exit code 7]", "[stopped at the time limit]", "a b\n1 $2 4\n2\nfive\n"]


def test_the_tools_share_files_and_workspaces_do_not(bubblewrap):
    pool, name = bubblewrap(), "a/$(b) é.py"
    replies = use(
        pool,
        ("editor", name, None, "x = 1 + 1\n"),
        ("editor", name, "1", "2"),
        ("editor", name, "+ 1", "+ 41"),
        ("python", f"exec(open({name!r}).read()); print(x)"),
        ("editor", "a"),
        ("editor", "missing"),
        ("python", "import sys; sys.stdout.buffer.write(b'\\xff'); 1 / 0"),
        ("python", f"print(len('{'x' * 500_000}'))"),
    )
    assert "occurs 2 times" in replies[1]
    assert replies[3:5] == ["42\n", "$(b) é.py"]
    assert replies[5].startswith("Error:") and "No such file" in replies[5]
    assert replies[6].startswith("[exit code 1]\n\ufffd") and "ZeroDivisionError" in replies[6]
    assert replies[7] == "500000\n"
    assert use(pool, ("shell", "ls")) == ["[no output]"]


def test_the_hosts_files_and_variables_are_out_of_sight(bubblewrap, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2")
    (secret := tmp_path / "secret").write_text("hunter2")
    replies = use(
        bubblewrap(),
        ("shell", f"env; cat {secret} {__file__}; ln -s {secret} link"),
        ("editor", "link"),
        ("editor", str(secret), None, "changed"),
        (
            "python",
            "import site, os; print([n for p in site.getsitepackages() if os.path.isdir(p) for n in os.listdir(p)])",
        ),
        ("shell", "touch /new /dev/new /usr/bin/new 2>&1 | grep -c 'Read-only'"),
    )
    assert "hunter2" not in "".join(replies) and replies[0].count("No such file") == 2
    assert secret.read_text() == "hunter2"
    assert replies[3:] == ["[]\n", "3\n"]


def test_there_is_no_network(bubblewrap):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        call = "python", f"import socket; socket.create_connection({listener.getsockname()}); print('connected')"
        assert "ConnectionRefusedError" in use(bubblewrap(), call)[0]
        assert use(bubblewrap(use="unsafe"), call) == ["connected\n"]


def test_there_are_no_capabilities_and_no_way_to_new_ones(bubblewrap):
    status, nested = use(bubblewrap(), ("shell", "cat /proc/self/status"), ("shell", "unshare --user true"))
    fields = dict(line.split(":", 1) for line in status.splitlines())
    assert [int(fields[name], 16) for name in ("CapPrm", "CapEff", "CapAmb", "NoNewPrivs")] == [0, 0, 0, 1]
    assert "unshare failed" in nested


HOGS = "import os, time\nfor _ in range(3): os.fork()\nheld = b'x' * (30 << 20)\ntime.sleep(60)"
FORKS = """
import os, time
for count in range(1, 100):
    try:
        if not os.fork():
            time.sleep(60)
    except BlockingIOError:
        break
print(count, "processes")
"""
FILES = "for name in range(9):\n    with open(str(name), 'wb') as file: file.write(bytes(1 << 20))"


@pytest.mark.parametrize(
    ("settings", "code", "expected"),
    [
        ({"seconds": 1.5}, "while True: pass", "[stopped at the time limit]"),
        ({"output_kb": 4}, "while True: print('x' * 99)", "[stopped at the output limit]"),
        ({"memory_mb": 100}, "held = b'x' * (200 << 20)", "MemoryError"),
        ({"memory_mb": 100}, HOGS, "[stopped at the memory limit]"),
        ({"processes": 8}, FORKS, "8 processes"),
        ({"disk_mb": 4}, FILES, "No space left on device"),
    ],
    ids=["an endless loop", "a flood of output", "a memory hog", "eight small hogs", "many processes", "many files"],
)
def test_a_limit_ends_the_command_and_the_sandbox_goes_on(settings, code, expected, bubblewrap):
    reply, after = use(bubblewrap(**settings), ("python", code), ("shell", "echo /proc/[0-9]*"))
    assert expected in reply and len(reply) < 4200
    assert len(after.split()) == 2  # The supervisor and this shell.


def test_a_cancelled_command_is_stopped_and_its_reply_is_not_the_next_ones(bubblewrap):
    name = uuid.uuid4().hex

    async def run():
        workspace = Workspace(bubblewrap(seconds=600))
        call = asyncio.create_task(workspace.shell(f"echo first; exec -a {name} sleep 600"))
        await asyncio.to_thread(wait_until, lambda: running(name))
        call.cancel()
        await asyncio.to_thread(wait_until, lambda: not running(name))
        reply = await workspace.shell("echo second")
        await workspace.close()
        return reply

    assert asyncio.run(run()) == "second\n"


@pytest.mark.usefixtures("bubblewrap")
@pytest.mark.parametrize("kind", ["bubblewrap", "unsafe"])
def test_nothing_outlives_a_killed_parent(kind, tmp_path):
    name = uuid.uuid4().hex
    script = (
        "import asyncio; from treadle.sandbox import *\n"
        f"workspace = Workspace(Sandboxes(SandboxConfig(use={kind!r}, seconds=600)))\n"
        f"asyncio.run(workspace.shell('touch file; (exec -a {name} sleep 600) & wait'))"
    )
    with subprocess.Popen([sys.executable, "-c", script], env=os.environ | {"TMPDIR": str(tmp_path)}) as parent:
        try:
            wait_until(lambda: running(name))
        finally:
            parent.kill()
    wait_until(lambda: not running(name) and not list(tmp_path.glob("treadle-*")))


def test_dangerous_system_calls_are_refused_and_ordinary_ones_are_not(bubblewrap):
    column = seccomp.ARCHITECTURES[platform.machine()][0]
    code = f"""import asyncio, ctypes, multiprocessing, socket
libc = ctypes.CDLL(None, use_errno=True)
calls = {[numbers[column] for numbers in seccomp.REFUSED.values()]}
print({{(libc.syscall(number, 0, 0, 0, 0, 0), ctypes.get_errno()) for number in calls}})
print(libc.socket(40, 1, 0), ctypes.get_errno())
print(multiprocessing.Pool(2).map(abs, [-1]), asyncio.run(asyncio.to_thread(abs, -2)), socket.socket().close())
"""
    with closing(Sandboxes()) as pool:
        assert use(pool, ("python", code))[0].split("\n")[:3] == ["{(-1, 1)}", "-1 1", "[1] 2 None"]


def test_the_doctors_probes_tell_a_guard_that_holds_from_one_that_does_not(bubblewrap, monkeypatch):
    grouped = cgroups.parent_group() is not None
    assert asyncio.run(guards_that_hold()) == {"seccomp": True, "processes": True, "memory": grouped}
    assert not (grouped and list(cgroups.parent_group().glob(f"treadle-{os.getpid()}-*")))
    monkeypatch.setattr("treadle.sandbox.bubblewrap.program", bytes)
    monkeypatch.setattr("treadle.sandbox.bubblewrap.parent_group", lambda: None)
    assert asyncio.run(guards_that_hold()) == {"seccomp": False, "processes": True, "memory": False}
