"""A vision-language model's processor: the tokens that stand for an image, and the pixels for its tower."""

import hashlib
import inspect
import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from treadle.chat.images import rgb_image
from treadle.errors import TreadleError, missing_extra, suggest
from treadle.runtime.hub import read_json

REMEMBERED = 4096
WITH_TOWERS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "gemma3", "gemma4")
"""The models whose text the decoder runs. It gives their images the positions and the attention that they need."""
# A model that takes one of these needs such things, which a pass through transformers would leave out.
_SPECIAL_INPUTS = ("image_grid_thw", "token_type_ids", "mm_token_type_ids", "cross_attention_mask")


class Vision:
    def __init__(self, model: str, folder: Path, options: Mapping[str, Any], remote_code: bool) -> None:
        import transformers

        if not transformers.utils.is_vision_available():
            raise missing_extra("An image", "vision")
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=remote_code)
        kind: Any = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
        taken = inspect.signature(kind.forward).parameters if kind else ()
        self._model = model
        self._folder = folder
        self._special = next((name for name in _SPECIAL_INPUTS if name in taken), None)
        self._in_decoder = config.model_type in WITH_TOWERS
        if not self._in_decoder:
            self.check_placeholders_suffice()
        try:
            self._processor: Any = (
                _for_images_alone(config, folder)
                if self._in_decoder
                else transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=remote_code)
            )
            self.mark = str(self._processor.image_token)
        except Exception as error:  # Each kind of processor fails in its own way.
            raise TreadleError(f"The image processor of {model} cannot be loaded: {error}") from error
        settings = self._processor.image_processor
        for name in options.keys() - settings.to_dict().keys():
            raise TreadleError(f"chat.image_options has {name!r}, an unknown key. {suggest(name, settings.to_dict())}")
        self._processor.image_processor = type(settings).from_dict(settings.to_dict() | dict(options))
        marked = self._processor.tokenizer.convert_tokens_to_ids(self.mark)
        self._placeholder = config.image_token_id if self._in_decoder else marked
        self._layouts: dict[bytes, tuple[np.ndarray, tuple[int, int]]] = {}

    def check_placeholders_suffice(self) -> None:
        if self._special:
            raise TreadleError(
                f"{self._model} can train on text only: its images need {self._special}, which Treadle does not supply "
                "to transformers. For images, choose a model like Qwen3.5, Gemma 3, SmolVLM or LLaVA."
            )

    def inputs(self, image: bytes) -> Mapping[str, Any]:
        """What the processor makes of one image, with no text around it."""
        picture = rgb_image(image)
        try:
            return self._processor(text=[self.mark], images=[[picture]], add_special_tokens=False, return_tensors="pt")
        except Exception as error:
            raise TreadleError(f"The model's processor refused an image of {picture.size} pixels: {error}") from error

    def tokens(self, image: bytes) -> np.ndarray:
        """The ids that stand for an image: placeholders, and whatever the model wants around and between them."""
        return self._layout(image)[0]

    def grid(self, image: bytes) -> tuple[int, int]:
        """The rows and columns of its placeholders, in a model that gives them such positions."""
        return self._layout(image)[1]

    def expand(self, text: str, images: Sequence[bytes]) -> str:
        """Rendered text, with each image's mark replaced by its tokens' text."""
        first, *rest = text.split(self.mark)
        if len(rest) != len(images):
            raise TreadleError(
                f"The prompt has {len(images)} images, but {len(rest)} places for one. Its text must not contain "
                f"{self.mark}, and the chat template must write that for each image."
            )
        decode = self._processor.tokenizer.decode
        blocks = (decode(self.tokens(image).tolist(), clean_up_tokenization_spaces=False) for image in images)
        return first + "".join(block + after for block, after in zip(blocks, rest, strict=True))

    def locate(self, tokens: Sequence[int] | np.ndarray, images: Sequence[bytes]) -> list[np.ndarray]:
        """The positions of each image's placeholders. Only a whole run counts, so a stray one is a plain token."""
        ids = np.asarray(tokens)
        found = []
        start = 0
        candidates = np.flatnonzero(ids == self._placeholder)
        for index, image in enumerate(images):
            block = self.tokens(image)
            slots = np.flatnonzero(block == self._placeholder)
            run = block[slots[0] : slots[-1] + 1]
            matches = (at for at in candidates[candidates >= start] if np.array_equal(ids[at : at + len(run)], run))
            at = next(matches, None)
            if at is None:
                raise TreadleError(f"The tokens lack the {len(slots)} placeholders of image {index}.")
            found.append(slots - slots[0] + at)
            start = at + len(run)
        return found

    def save(self, folder: Path) -> None:
        if not self._in_decoder:
            self._processor.save_pretrained(folder)
            return
        copy_processor_files(self._folder, folder)
        self._processor.image_processor.save_pretrained(folder)
        whole = folder / "processor_config.json"
        if whole.is_file():  # Its own copy of the settings comes first.
            settings = read_json(whole) | {"image_processor": read_json(folder / "preprocessor_config.json")}
            whole.write_text(json.dumps(settings, indent=2) + "\n")

    def _layout(self, image: bytes) -> tuple[np.ndarray, tuple[int, int]]:
        key = hashlib.sha256(image).digest()
        layout = self._layouts.get(key)
        if layout is None:
            inputs = self.inputs(image)
            grid = (0, 0)
            block = inputs["input_ids"][0].numpy().astype(np.int32)
            if self._in_decoder and (np.diff(np.flatnonzero(block == self._placeholder)) > 1).any():
                raise TreadleError("An image was cut into crops. Set chat.image_options.do_pan_and_scan = false.")
            if "image_grid_thw" in inputs:
                grid = tuple((inputs["image_grid_thw"][0, 1:] // self._processor.image_processor.merge_size).tolist())
            if len(self._layouts) >= REMEMBERED:
                self._layouts.clear()
            layout = self._layouts[key] = block, grid
        return layout


def copy_processor_files(source: Path, target: Path) -> None:
    for path in source.glob("*processor_config.json"):
        shutil.copyfile(path, target / path.name)


def _for_images_alone(config: Any, folder: Path) -> Any:
    """The model's processor without its parts for video and sound, which need libraries that images do not."""
    import transformers

    whole: Any = transformers.PROCESSOR_MAPPING[type(config)]
    lenient = type(whole.__name__, (whole,), {"check_argument_for_proper_class": lambda *_: None})
    written = whole.get_processor_dict(folder)[0]
    taken = inspect.signature(whole.__init__).parameters
    parts = dict.fromkeys(whole.get_attributes()) | {
        "image_processor": transformers.AutoImageProcessor.from_pretrained(folder),
        "tokenizer": transformers.AutoTokenizer.from_pretrained(folder),
    }
    return lenient(**{name: value for name, value in written.items() if name in taken} | parts)
