"""Opens whatever a user points `eval`, `sample` or `export` at: a model, a run or an export."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from treadle.chat import Chat
from treadle.config.run import Config
from treadle.errors import TreadleError
from treadle.model.policy_files import quantized_base
from treadle.run.folder import RunFolder, StepChoice
from treadle.runtime.hub import ADAPTER_CONFIG, read_json
from treadle.types import Sampler
from treadle.workers.setup import Setup

ON_THIS_MACHINE: dict[str, Any] = {"server": None, "cluster": None, "vllm": {}}
"""Where a run was trained says nothing of where it can be used now."""
TASK = ("data", "mix", "reward", "environment", "sandbox", "rollout", "algorithm", "eval", "seed")


@dataclass(frozen=True)
class Target:
    settings: dict[str, Any]
    """Config values that come with it: a run's whole config, or else just the model."""
    checkpoint: Path | None = None
    adapter: Path | None = None

    def on_task_of(self, run: str) -> "Target":
        """The same weights, with that run's sets, prompts, rewards and sampling."""
        if not RunFolder(run).exists:
            raise TreadleError(f"{run} is not a run folder, which --like needs.")
        theirs = find_target(run, step=0).settings
        task = {key: theirs[key] for key in TASK if key in theirs}
        return replace(self, settings={key: each for key, each in self.settings.items() if key not in TASK} | task)

    def sampler(self, config: Config, chat: Chat) -> Sampler:
        from treadle.learner.policy import read_weights
        from treadle.model.peft_files import read_peft

        if config.server:
            raise TreadleError("Only `treadle train` uses a server. Leave `server` out to sample here.")
        sampler = Setup.of(config, config.lora.rank).start_sampler(chat)
        if self.checkpoint:
            sampler.update_weights(read_weights(self.checkpoint, version=0))
        elif self.adapter:
            sampler.update_weights(read_peft(self.adapter, base=chat.model))
        return sampler


def find_target(name: str, step: StepChoice = None) -> Target:
    folder = RunFolder(name)
    if folder.exists or folder.lost_config:
        config = folder.config()
        checkpoint = folder.weights(step) if step != 0 else None
        if step == 0 and config.warmup.data:
            checkpoint = folder.warmup.weights(config.warmup.steps)
        settings = folder.record()["config"] | ON_THIS_MACHINE
        latest = folder.checkpoint(max(folder.checkpoint_steps(), default=0))
        if quantize := quantized_base(checkpoint or latest):
            settings["quantize"] = quantize
        return Target(settings, checkpoint=checkpoint)
    if step is not None:
        raise TreadleError(f"--step chooses among a run's checkpoints, and {name} is not a run folder.")
    if (folder.path / ADAPTER_CONFIG).is_file():
        settings = {"model": read_json(folder.path / ADAPTER_CONFIG).get("base_model_name_or_path")}
        if quantize := quantized_base(folder.path):
            settings["quantize"] = quantize
        tokenizer = folder.path / "tokenizer_config.json"
        if (template := folder.path / "chat_template.jinja").is_file():
            settings["chat"] = {"template": str(template)}
        elif tokenizer.is_file() and "chat_template" not in read_json(tokenizer):
            settings["chat"] = {"template": "none"}
        return Target(settings, adapter=folder.path)
    return Target({"model": name})
