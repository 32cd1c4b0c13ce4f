"""What llama.cpp's converter does to several families, undone for `from_gguf` and `adapt_gguf`."""

import re
from math import prod

import torch

from chitu.models.architecture import Json
from chitu.weights.loader import renamed
from chitu.weights.tensors import Stored, StoredTensor

# Some architectures have these in place of Llama's ffn_norm, and some as well as that.
POST_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
ROUTER_BIAS = {r"exp_probs_b\.bias": "mlp.gate.e_score_correction_bias"}
_SSM_NAMES = {
    "a$": "A_log",
    "d$": "D",
    r"dt\.bias": "dt_bias",
    r"(in|out)\.": r"\1_proj.",
    r"(conv1d|norm)\.": r"\1.",
}


def pick(keys: Json, **names: str) -> Json:
    """Each of config.json's keys from the GGUF key that is named for it, if the file has that."""
    return {name: keys[key] for name, key in names.items() if key in keys}


def has(tensors: Json, part: str) -> bool:
    """Whether any tensor has this in its name."""
    return any(part in name for name in tensors)


def layer_types(keys: Json, tensors: Json, default: str, **weights: str) -> list[str]:
    """A layer is of the first kind whose weight it has. An MTP layer is left out."""

    def kind(layer: str) -> str:
        return next((k for k, w in weights.items() if f"{layer}.{w}.weight" in tensors), default)

    count = keys["block_count"] - keys.get("nextn_predict_layers", 0)
    return [kind(f"model.layers.{i}") for i in range(count)]


def windowed_layers(keys: Json) -> Json:
    """layer_types, if the file says which layers have a window."""
    if (pattern := keys.get("attention.sliding_window_pattern")) is None:
        return {}
    if not isinstance(pattern, list):  # the last of every so many is full
        pattern = [not pattern or (i + 1) % pattern for i in range(keys["block_count"])]
    return {"layer_types": ["sliding_attention" if own else "full_attention" for own in pattern]}


def partial_rotary_factor(keys: Json) -> Json:
    head = keys.get("attention.key_length") or (
        keys["embedding_length"] // keys["attention.head_count"]
    )
    return {"partial_rotary_factor": keys.get("rope.dimension_count", head) / head}


def unpair_rotary(stored: Stored, head_size: int) -> Stored:
    """Conversion may make neighbours of the rows of q and k that rotate together."""
    result = dict(stored)
    for name, tensor in stored.items():
        if re.search(r"\.[qk]_proj\.", name) and not tensor.shape[0] % head_size:
            order = torch.arange(tensor.shape[0]).view(-1, head_size // 2, 2).mT.flatten()
            result[name] = tensor.take_rows(order)
    return result


def centre_norms(stored: Stored, pattern: str) -> Stored:
    """Conversion adds the 1 that a zero-centred norm adds as it runs."""
    return {
        name: tensor.mapped(lambda weight: weight - 1) if re.search(pattern, name) else tensor
        for name, tensor in stored.items()
    }


def restore_ssm(stored: Stored, module: str) -> Stored:
    """Puts the tensors of Mamba-2 or a delta net under `module`, in the form they were trained in.

    A file has -exp(A_log), and gives Mamba-2's vectors a second dimension.
    """

    def restored(name: str, tensor: StoredTensor) -> StoredTensor:
        flat = (prod(tensor.shape),)
        if name.endswith(".ssm_a"):
            return tensor.mapped(lambda rate: (-rate).log(), flat)
        if name.endswith((".ssm_d", ".ssm_norm.weight")):
            return tensor.mapped(torch.clone, flat)
        return as_depthwise(tensor) if name.endswith(".ssm_conv1d.weight") else tensor

    names = {f"ssm_{theirs}": f"{module}.{ours}" for theirs, ours in _SSM_NAMES.items()}
    return renamed({name: restored(name, tensor) for name, tensor in stored.items()}, names)


def as_depthwise(taps: StoredTensor) -> StoredTensor:
    """A convolution's [channels, taps] as [channels, 1, taps]."""
    return taps.mapped(torch.clone, (taps.shape[0], 1, taps.shape[-1]))
