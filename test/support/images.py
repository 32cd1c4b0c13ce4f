"""Tiny vision-language checkpoints, pictures for them, and transformers as the oracle of both."""

import json
from base64 import b64encode
from io import BytesIO

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from support.checkpoints import random_model, save_byte_tokenizer

VOCABULARY = 288
TEMPLATE = (  # like SmolVLM's first, it shows only a list of parts
    "{% for m in messages %}<s>{{ m.role }}:{% for p in m.content %}"
    "{{ 'IMAGE' if p.type == 'image' else p.text }}{% endfor %}</s>{% endfor %}"
    "{{ '<s>assistant:' if add_generation_prompt }}"
)
_SIGLIP = {
    "hidden_size": 36,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 24,
    "patch_size": 3,
}
_QWEN = {
    "depth": 3,
    "hidden_size": 40,
    "intermediate_size": 44,
    "num_heads": 2,
    "out_hidden_size": 128,
    "num_position_embeddings": 25,
    "patch_size": 4,
}
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
_TOKENS = {  # from 256 on
    "idefics3": ["<image>", "<fake_token_around_image>", "<global-img>", *_TILES],
    "gemma3": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
}


def picture(seed, width=50, height=37):
    pixels = np.random.default_rng(seed).integers(256, size=(5, 6, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC)


def png(image):
    image.save(file := BytesIO(), "PNG")
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + b64encode(png(image)).decode()


def user(*parts):
    """A message in OpenAI's form, of texts and pictures."""
    return {
        "role": "user",
        "content": [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "image_url", "image_url": {"url": data_url(part)}}
            for part in parts
        ],
    }


class VisionModel:
    """Saves a checkpoint of a family in `folder`, and keeps transformers' model and processor."""

    def __init__(self, folder, family):
        self.folder, self.family = folder, family
        self.model = _random_model(family)
        self.model.save_pretrained(folder)
        save_byte_tokenizer(folder)
        backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
        backend.add_special_tokens(_TOKENS.get(family, _QWEN_TOKENS))
        backend.save(str(folder / "tokenizer.json"))
        written = {"idefics3": "<image>", "gemma3": "<start_of_image>"}.get(
            family, "<|vision_start|><|image_pad|><|vision_end|>"
        )
        self._template = TEMPLATE.replace("IMAGE", written)
        (folder / "chat_template.jinja").write_text(self._template)
        named = dict(zip(("image_token", "boi_token", "eoi_token"), _TOKENS["gemma3"], strict=True))
        self._tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=backend, extra_special_tokens=named if family == "gemma3" else {}
        )
        self._images = _image_processor(family)
        (folder / "preprocessor_config.json").write_text(self._images.to_json_string())

    def inputs(self, *parts):
        """What transformers makes of one message."""
        images = [part for part in parts if not isinstance(part, str)]
        content = [
            {"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts
        ]
        text = self._tokenizer.apply_chat_template(
            [{"role": "user", "content": content}],
            chat_template=self._template,
            tokenize=False,
            add_generation_prompt=True,
        )
        if self.family == "idefics3":
            processor = transformers.Idefics3Processor(self._images, self._tokenizer, 16)
        elif self.family == "gemma3":
            processor = transformers.Gemma3Processor(self._images, self._tokenizer, None, 16)
        else:  # its processor needs torchvision, for videos
            made = self._images(images, return_tensors="pt")
            counts = [*(made["image_grid_thw"].prod(1) // 4).tolist(), 0]
            pieces = zip(text.split(_QWEN_TOKENS[0]), counts, strict=True)
            text = "".join(piece + _QWEN_TOKENS[0] * count for piece, count in pieces)
            return {**made, **self._tokenizer(text, return_tensors="pt")}
        return dict(processor(images=[images], text=[text], return_tensors="pt"))

    def logprobs(self, inputs, output):
        ids = torch.cat([inputs["input_ids"], torch.tensor([output])], dim=1)
        given = {key: value for key, value in inputs.items() if "pixel" in key or "grid" in key}
        if self.family != "idefics3":
            key = "token_type_ids" if self.family == "gemma3" else "mm_token_type_ids"
            given[key] = (ids == 256).int()
        with torch.no_grad():
            return self.model(input_ids=ids, **given).logits[0].log_softmax(-1)


def _image_processor(family):
    levels = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
    if family == "idefics3":
        sizes = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 24}}
        return transformers.Idefics3ImageProcessorPil(**sizes, **levels)
    if family == "gemma3":
        return transformers.Gemma3ImageProcessorPil(size={"height": 24, "width": 24}, **levels)
    size = {"shortest_edge": 256, "longest_edge": 4096}
    return transformers.Qwen2VLImageProcessorPil(size=size, patch_size=4, **levels)


def _random_model(family):
    inner = {"idefics3": "llama", "qwen3_vl": "qwen3"}.get(family, f"{family}_text")
    layers = {"num_hidden_layers": 3} if family == "qwen3_vl" else {}
    text = random_model(inner, vocab_size=VOCABULARY, max_position_embeddings=512, **layers)
    settings = json.loads(text.config.to_json_string(use_diff=False))
    own = {"vision_config": dict(_QWEN), "image_token_id": 256}
    if family == "idefics3":
        own["vision_config"] = dict(_SIGLIP)
    elif family == "gemma3":
        own = {"vision_config": dict(_SIGLIP), "image_token_index": 256, "mm_tokens_per_image": 16}
    elif family == "qwen3_vl":
        settings["model_type"] = "qwen3_vl_text"
        settings["rope_parameters"]["mrope_section"] = [12, 7, 5]
        own["vision_config"]["deepstack_visual_indexes"] = [0, 1]
    tied = text.config.tie_word_embeddings
    config = AutoConfig.for_model(family, text_config=settings, tie_word_embeddings=tied, **own)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    generator = torch.Generator().manual_seed(1)
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1:
            tensor.normal_(0.0 if "bias" in name else 1.0, 0.2, generator=generator)
        else:
            tensor.normal_(0.0, tensor[0].numel() ** -0.5, generator=generator)
    inside = model.model.text_model if family == "idefics3" else model.model.language_model
    inside.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    return model
