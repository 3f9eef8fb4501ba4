"""A tiny random vision-language model, pictures for it, and transformers as its oracle."""

import io

import numpy as np
import tiny
import torch
import transformers
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from treadle.chat.images import data_url

# Like many real ones, it reads only lists of parts.
TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role[0] }}:{% for p in m.content %}"
    "{% if p.type == 'image' %}<image>{% else %}{{ p.text }}{% endif %}{% endfor %}<eot>\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def make_model(folder):
    """An Idefics3, as SmolVLM is. A picture is 4 placeholders; a wide or tall one, or a square, is split into tiles."""
    tokenizer = tiny.make_tokenizer(TEMPLATE)
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer.add_tokens(["<global-img>", *tiles], special_tokens=True)
    pictures = Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    processor = transformers.Idefics3Processor(pictures, tokenizer, image_seq_len=4, chat_template=TEMPLATE)
    layers = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    ids = {"bos_token_id": tiny.START, "eos_token_id": tiny.END, "pad_token_id": tiny.END}
    config = transformers.Idefics3Config(
        text_config=layers
        | ids
        | {"model_type": "llama", "vocab_size": len(tokenizer), "max_position_embeddings": 512},
        vision_config=layers | {"image_size": 16, "patch_size": 4},
        image_token_id=processor.image_token_id,
        pad_token_id=tiny.END,
        scale_factor=2,
    )
    torch.manual_seed(0)
    model = transformers.Idefics3ForConditionalGeneration(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name and "bias" not in name else 0.0, 0.2)
    model.generation_config.eos_token_id = [tiny.END, tiny.TURN_END]
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def picture(seed=0, size=(24, 24)):
    pixels, file = np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8), io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def asking(*images, text="What?"):
    parts = [{"type": "image_url", "image_url": {"url": data_url(image)}} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


class Oracle:
    def __init__(self, folder):
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(folder).eval()
        self.processor = transformers.AutoProcessor.from_pretrained(folder)

    def inputs(self, text, images):
        pictures = [[Image.open(io.BytesIO(image)) for image in images]]
        return self.processor(text=[text], images=pictures, add_special_tokens=False, return_tensors="pt")

    @torch.no_grad()
    def logprobs(self, tokens, images):
        """Aligned with `tokens`: the first entry is 0."""
        pixels = {key: value for key, value in self.inputs("<image>" * len(images), images).items() if "pixel" in key}
        return tiny.oracle_logprobs(lambda ids: self.model(input_ids=ids, **pixels), tokens).numpy()
