"""Makes an export prompt its model as the run did: a default system prompt, and the model card's code."""

import json
from pathlib import Path

from treadle.chat import Chat
from treadle.config.run import Config

_DEFAULT_SYSTEM = (
    "{% if not messages or messages[0]['role'] not in ['system', 'developer'] %}"
    "{% set run_system = TEXT %}"
    "{% if messages and messages[0]['content'] is not string %}"
    "{% set run_system = [{'type': 'text', 'text': run_system}] %}"
    "{% endif %}"
    "{% set messages = [{'role': 'system', 'content': run_system}] + messages %}"
    "{% endif %}\n"
)


def write_default_system_prompt(config: Config, to: Path) -> None:
    """Makes the templates in `to` give the run's system prompt to a chat that has none, if all sources share it."""
    system, *others = {source.data.system_prompt for source in config.sources.values()}
    if not system or others:
        return
    for file in [*to.glob("chat_template.jinja"), *to.glob("additional_chat_templates/*.jinja")]:
        source = file.read_text(encoding="utf-8")
        file.write_text(_DEFAULT_SYSTEM.replace("TEXT", _quoted(system)) + source, encoding="utf-8")


def usage(config: Config, chat: Chat, adapter_dtype: str | None) -> list[str]:
    """The card's section on use. For an adapter, `adapter_dtype` is what the run computed in."""
    code = "\n".join([*_loading(chat, adapter_dtype), "", "", *_answering(config, chat)])
    parts = ["## Use", "\n".join(f"    {line}".rstrip() for line in code.split("\n"))]
    first, *others = config.sources
    for name in others:
        data = config.sources[name].data
        if data.system_prompt != config.sources[first].data.system_prompt or (
            data.prompt_suffix != config.sources[first].data.prompt_suffix
        ):
            own = f"system={_quoted(data.system_prompt or '')}, suffix={_quoted(data.prompt_suffix)}"
            parts += ["Another source of the run had other prompts:", f"    answer(question, {own})"]
    return parts


def _loading(chat: Chat, adapter_dtype: str | None) -> list[str]:
    # `AutoModelForCausalLM` would refuse a model with a tower, or load its text alone under other names.
    loader = "AutoModelForImageTextToText" if chat.has_vision else "AutoModelForCausalLM"
    trust = ", trust_remote_code=True" if chat.remote_code else ""
    tokenizer = f"tokenizer = AutoTokenizer.from_pretrained(FOLDER_OR_ID{trust})"
    if adapter_dtype is None:
        model = f"model = {loader}.from_pretrained(FOLDER_OR_ID{trust})"
        return [f"from transformers import {loader}, AutoTokenizer", "", tokenizer, model]
    remarks = []
    if Path(chat.model).is_absolute():
        remarks.append("# The base is a folder. A copy of this adapter on the hub does not name it, so give your own.")
    return [
        "from peft import PeftConfig, PeftModel",
        f"from transformers import {loader}, AutoTokenizer, GenerationConfig",
        "",
        tokenizer,
        "adapter = PeftConfig.from_pretrained(FOLDER_OR_ID)",
        *remarks,
        f"base = {loader}.from_pretrained(",
        f'    adapter.base_model_name_or_path, revision=adapter.revision, dtype="{adapter_dtype}"{trust}',
        ")",
        "base.generation_config = GenerationConfig.from_pretrained(FOLDER_OR_ID)",
        "model = PeftModel.from_pretrained(base, FOLDER_OR_ID)",
    ]


def _answering(config: Config, chat: Chat) -> list[str]:
    data = next(iter(config.sources.values())).data
    stops = list(config.rollout.stop)
    system, suffix = _quoted(data.system_prompt or ""), _quoted(data.prompt_suffix)
    if chat.templated:
        content = '[{{"type": "text", "text": {}}}]' if chat.has_vision else "{}"
        lines = [
            f"def answer(question, system={system}, suffix={suffix}):",
            f'    messages = [{{"role": "system", "content": {content.format("system")}}}] if system else []',
            f'    messages.append({{"role": "user", "content": {content.format("question + suffix")}}})',
            '    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")',
        ]
    else:
        lines = [
            f"def answer(question, suffix={suffix}):",
            '    inputs = tokenizer(question + suffix, return_tensors="pt")',
        ]
    stopping = f", stop_strings={_quoted(stops)}, tokenizer=tokenizer" if stops else ""
    return [
        *lines,
        f"    tokens = model.generate(**inputs.to(model.device), max_new_tokens={config.rollout.max_tokens}{stopping})",
        '    return tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)',
    ]


def _quoted(value: str | list[str]) -> str:
    """A literal on one line, which Python and Jinja read alike."""
    return json.dumps(value, ensure_ascii=False)
