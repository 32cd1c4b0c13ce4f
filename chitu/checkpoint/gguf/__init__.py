"""GGUF, llama.cpp's format: a model's settings, tokenizer and tensors, in one file or a few.

What all architectures share is translated here, into Llama's names. The rest is passed on under
config.json's key `gguf`, for the family's `from_gguf` and `adapt_gguf`.
"""

import json
import re
from array import array
from collections.abc import Iterator
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from chitu.checkpoint.base import Checkpoint, RawTensor, TensorFiles, Unpickle
from chitu.checkpoint.gguf.files import File, find_files
from chitu.checkpoint.gguf.header import Strings, TensorInfo
from chitu.errors import ChituError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from chitu.checkpoint.gguf.vocabulary import GgufVocabulary

_REQUIRED_KEYS = {
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
}
_KEYS = _REQUIRED_KEYS | {
    "feed_forward_length": "intermediate_size",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "rope.freq_base": "rope_theta",
}
_ROPE_KEYS = {
    "type": "rope_type",
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}

_EMBEDDING = "token_embd.weight"
_ROPE_TENSORS = {
    "rope_freqs.weight": "divisors",  # all that is kept of Llama 3's scaling, and of Gemma 4's
    "rope_factors_long.weight": "long_factor",
    "rope_factors_short.weight": "short_factor",
}
_MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "nextn.eh_proj": "eh_proj",
    "nextn.enorm": "enorm",
    "nextn.hnorm": "hnorm",
    "nextn.embed_tokens": "embed_tokens",
    "nextn.shared_head_norm": "shared_head.norm",
    "nextn.shared_head_head": "shared_head.head",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in ("gate", "up", "down")},
}
_VISION = ("v.", "mm.")  # Ollama keeps an encoder in the language model's file
_UNQUANTISED = ("BF16", "F16", "F32", "I32")


class GGUFCheckpoint(Checkpoint):
    def __init__(self, location: str) -> None:
        super().__init__(location)
        self._files = find_files(location)
        self._metadata = self._files[0].header.metadata
        if (count := self._metadata.get("split.count") or 1) != len(self._files):
            raise ChituError(
                f"{self} is one of {count} parts, whose names must end as in "
                f"-00001-of-{count:05}.gguf"
            )
        if (kind := self._metadata.get("general.type", "model")) != "model":
            raise ChituError(f"{self} is not a language model: its general.type is {kind}")

    def has_config(self) -> bool:
        return _EMBEDDING in self._tensors

    def config(self) -> dict[str, Any]:
        architecture = self._metadata.get("general.architecture")
        keys = self._section(f"{architecture}.")
        lacking = [f"{architecture}.{key}" for key in _REQUIRED_KEYS if key not in keys]
        if lacking or not self.has_config():
            raise ChituError(
                f"{self} is not a whole language model: it lacks {[*lacking, _EMBEDDING][0]}"
            )
        if keys.get("attention.causal") is False or keys.get("pooling_type"):
            raise ChituError(
                f"{self} is a model for embeddings or ranking, which chitu reads only from its "
                "original folder or Hub id"
            )
        if self._section("prism.hadamard."):
            raise ChituError(
                f"{self} needs its activations rotated (prism.hadamard), which chitu lacks"
            )
        # All of a layer's experts have one type, so the first stands for them.
        tensors: dict[str, list[Any]] = {
            name: [info.dtype, *info.shape]
            for name, _, info in self._translated()
            if not re.search(r"\.experts\.[1-9]", name)
        }
        matrices = [dtype for dtype, *shape in tensors.values() if len(shape) == 2]
        config = {
            "model_type": architecture,
            "vocab_size": self._tensors[_EMBEDDING][1].shape[0],
            "num_key_value_heads": None,
            "head_dim": None,
            "tie_word_embeddings": "lm_head.weight" not in tensors,
            "attention_bias": "model.layers.0.self_attn.o_proj.bias" in tensors,
            "mlp_bias": "model.layers.0.mlp.down_proj.bias" in tensors,
            "rope_scaling": self._rope_scaling(architecture),
            "gguf": keys,
            "gguf_tensors": tensors,
            **{name: keys[key] for key, name in _KEYS.items() if key in keys},
        }
        for name in ("num_key_value_heads", "intermediate_size"):
            if isinstance(config.get(name), list):  # by layer, with 0 for one of another kind
                config[name] = max(config[name], default=None)
        if extra := keys.get("nextn_predict_layers"):  # the MTP layer is counted as a last block
            config["num_hidden_layers"] -= extra
        if quantised := [dtype for dtype in matrices if dtype not in _UNQUANTISED]:
            commonest = max(sorted(set(quantised)), key=quantised.count)
            config["quantization_config"] = {"quant_method": "gguf", "type": commonest}
        return config

    def generation_config(self) -> dict[str, Any]:
        keys = self._section("general.sampling.")
        sampling = {name: keys[key] for key, name in _SAMPLING_KEYS.items() if key in keys}
        if "tokenizer.ggml.tokens" not in self._metadata:
            return sampling
        return sampling | {"eos_token_id": self._vocabulary.stop_tokens()}

    def tokenizer(self) -> "Tokenizer":
        return self._vocabulary.tokenizer()

    def tokenizer_config(self) -> dict[str, Any]:
        return self._vocabulary.named_tokens()

    def chat_template(self) -> str | None:
        return self._metadata.get("tokenizer.chat_template")

    def tensors(self, unpickle: Unpickle) -> dict[str, RawTensor]:
        paths = dict(zip(self._files, self.weight_files(), strict=True))
        files = TensorFiles()
        return {
            name: files.tensor(paths[file], info.shape, info.dtype, info.start, info.stop)
            for name, file, info in self._translated()
        }

    def weight_files(self) -> list[Path]:
        return [file.fetch() for file in self._files]

    def save_metadata(self, folder: Path) -> None:
        self.tokenizer().save(str(folder / "tokenizer.json"))
        for name, content in {
            "config": self.config(),
            "generation_config": self.generation_config(),
            "tokenizer_config": self.tokenizer_config() | {"chat_template": self.chat_template()},
        }.items():
            (folder / f"{name}.json").write_text(json.dumps(content))

    @cached_property
    def _vocabulary(self) -> "GgufVocabulary":
        from chitu.checkpoint.gguf.vocabulary import GgufVocabulary  # a rank seldom needs it

        return GgufVocabulary(str(self), self._metadata)

    @cached_property
    def _tensors(self) -> dict[str, tuple[File, TensorInfo]]:
        found = {n: (file, info) for file in self._files for n, info in file.header.tensors.items()}
        if len(found) != self._metadata.get("split.tensors.count", len(found)):
            raise ChituError(f"the parts of {self} don't belong together")
        return found

    def _translated(self) -> Iterator[tuple[str, File, TensorInfo]]:
        for name, (file, info) in self._tensors.items():
            if found := re.fullmatch(r"blk\.(\d+)\.(.+?)(\.weight|\.bias|\.\w*scale|)", name):
                for module, part in _layer_modules(found[2], info):
                    yield f"model.layers.{found[1]}.{module}{found[3]}", file, part
            elif name not in _ROPE_TENSORS and not name.startswith(_VISION):
                module, dot, kind = name.rpartition(".")
                yield _MODULES.get(module, module) + dot + kind, file, info

    def _rope_scaling(self, architecture: str | None) -> dict[str, Any] | None:
        factors = {}
        for name in _ROPE_TENSORS.keys() & self._tensors.keys():
            file, info = self._tensors[name]
            factors[_ROPE_TENSORS[name]] = array("f", file.read(info.start, info.stop)).tolist()
        if "divisors" in factors:
            return {"rope_type": "divided"} | factors
        keys = self._section(f"{architecture}.rope.scaling.")
        given = {name: keys[key] for key, name in _ROPE_KEYS.items() if key in keys}
        if factors:
            own = {"rope_type": "longrope", "attention_factor": keys.get("attn_factor")}
            return given | own | factors
        if keys.get("type", "linear" if keys.get("factor") else "none") == "none":
            return None
        if tenth := keys.get("yarn_log_multiplier"):
            given["mscale"] = given["mscale_all_dim"] = 10 * tenth
        return {"rope_type": "linear"} | given

    def _section(self, prefix: str) -> dict[str, Any]:
        return {
            key.removeprefix(prefix): _as_json(value)
            for key, value in self._metadata.items()
            if key.startswith(prefix)
        }


def _layer_modules(module: str, info: TensorInfo) -> Iterator[tuple[str, TensorInfo]]:
    """One, or else one for each expert of a stack: [experts, outputs, inputs], or [experts]."""
    if not (stack := re.fullmatch(r"ffn_(gate|up|down|gate_up)_exps", module)):
        yield _LAYER_MODULES.get(module, module), info
        return
    (count, *rest), parts = info.shape, stack[1].split("_")
    shape = (rest[0] // len(parts), *rest[1:]) if rest else (1,)
    size = (info.stop - info.start) // count // len(parts)
    for at, (expert, part) in enumerate(product(range(count), parts)):
        start = info.start + at * size
        yield (
            f"mlp.experts.{expert}.{part}_proj",
            TensorInfo(shape, info.dtype, start, start + size),
        )


def _as_json(value: Any) -> Any:
    """A float32 becomes the shortest decimal that rounds to it, which is what its author wrote."""
    if isinstance(value, float):
        return float(str(np.float32(value)))
    return value.decode() if isinstance(value, Strings) else value
