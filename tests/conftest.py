import os
import signal

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "DO_NOT_TRACK": "1"}
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
# Tiny models gain nothing from a second thread, and spinning ones would starve the tests' child processes.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# With no GPU, Triton's kernels run in its interpreter. It decides that when it is first imported.
os.environ.setdefault("TRITON_INTERPRET", "0" if os.path.exists("/dev/nvidiactl") else "1")  # noqa: PTH110

import pytest

pytest_plugins = ["ray_fixtures", "sandbox_fixtures"]
# A shell's background job ignores Ctrl-C, and so would the children that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    import tiny

    return tiny.make_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_model(tiny_folder):
    import treadle

    return treadle.load_model(tiny_folder, device="cpu")


@pytest.fixture(scope="session")
def tiny_oracle(tiny_folder):
    import tiny

    return tiny.oracle(tiny_folder).requires_grad_(False)


@pytest.fixture
def run_config(tiny_folder, tmp_path):
    """A run of a few quick steps, whose reward a random model earns in part."""
    import tiny

    (tmp_path / "reward.py").write_text(
        "def letters(completion, answer):\n    return sum(c.isascii() and c.isalpha() for c in completion) / 8\n"
    )
    rows = [{"prompt": f"question {index}", "answer": str(index)} for index in range(8)]
    return {
        "model": tiny_folder,
        "device": "cpu",
        "out": str(tmp_path / "run"),
        "steps": 4,
        "reward": f"{tmp_path / 'reward.py'}:letters",
        "data": {"train": tiny.write_lines(tmp_path / "train.jsonl", rows)},
        "rollout": {"prompts": 4, "group_size": 4, "max_tokens": 8},
        "lora": {"rank": 4},
        "optimizer": {"lr": 1e-2},
    }


@pytest.fixture
def command(capsys):
    """Runs `treadle ...` in this process, and returns its exit status, output and messages."""
    from treadle.cli import main

    def run(*arguments):
        capsys.readouterr()
        try:
            main([str(argument) for argument in arguments])
            status = 0
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run
