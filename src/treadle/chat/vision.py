"""A vision-language model's processor: the tokens that stand for an image, and the pixels for its tower."""

import hashlib
import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from treadle.chat.images import open_image
from treadle.errors import TreadleError, missing_extra, suggest

REMEMBERED = 4096
# A model that takes one of these gives images positions or attention of their own, which a pass here would leave out.
_SPECIAL_INPUTS = ("image_grid_thw", "token_type_ids", "mm_token_type_ids", "cross_attention_mask")


class Vision:
    def __init__(self, model: str, folder: Path, options: Mapping[str, Any], remote_code: bool) -> None:
        import transformers

        if not transformers.utils.is_vision_available():
            raise missing_extra("An image", "vision")
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=remote_code)
        kind: Any = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
        if kind and (
            special := [name for name in _SPECIAL_INPUTS if name in inspect.signature(kind.forward).parameters]
        ):
            raise TreadleError(
                f"{model} can train on text only: its images need {special[0]}, which Treadle does not supply. "
                "For images, choose a model like SmolVLM, Idefics3 or LLaVA."
            )
        try:
            self._processor: Any = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=remote_code)
            self.mark = str(self._processor.image_token)
        except Exception as error:  # Each kind of processor fails in its own way.
            raise TreadleError(f"The image processor of {model} cannot be loaded: {error}") from error
        settings = self._processor.image_processor
        for name in options.keys() - settings.to_dict().keys():
            raise TreadleError(f"chat.image_options has {name!r}, an unknown key. {suggest(name, settings.to_dict())}")
        self._processor.image_processor = type(settings).from_dict(settings.to_dict() | dict(options))
        self._placeholder = self._processor.tokenizer.convert_tokens_to_ids(self.mark)
        self._blocks: dict[bytes, np.ndarray] = {}

    def inputs(self, image: bytes) -> Mapping[str, Any]:
        """What the processor makes of one image, with no text around it."""
        from PIL.ImageOps import exif_transpose

        picture = exif_transpose(open_image(image)).convert("RGB")
        try:
            return self._processor(text=[self.mark], images=[[picture]], add_special_tokens=False, return_tensors="pt")
        except Exception as error:
            raise TreadleError(f"The model's processor refused an image of {picture.size} pixels: {error}") from error

    def tokens(self, image: bytes) -> np.ndarray:
        """The ids that stand for an image: placeholders, and whatever the model wants around and between them."""
        key = hashlib.sha256(image).digest()
        if (block := self._blocks.get(key)) is None:
            if len(self._blocks) >= REMEMBERED:
                self._blocks.clear()
            block = self._blocks[key] = self.inputs(image)["input_ids"][0].numpy().astype(np.int32)
        return block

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
        ids, found, start = np.asarray(tokens), [], 0
        candidates = np.flatnonzero(ids == self._placeholder)
        for index, image in enumerate(images):
            block = self.tokens(image)
            slots = np.flatnonzero(block == self._placeholder)
            run = block[slots[0] : slots[-1] + 1]
            matches = (at for at in candidates[candidates >= start] if np.array_equal(ids[at : at + len(run)], run))
            if (at := next(matches, None)) is None:
                raise TreadleError(f"The tokens lack the {len(slots)} placeholders of image {index}.")
            found.append(slots - slots[0] + at)
            start = at + len(run)
        return found

    def save(self, folder: Path) -> None:
        self._processor.save_pretrained(folder)
