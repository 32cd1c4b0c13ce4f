"""Writers for the published low-bit formats, element by element and with nothing of chitu's.

Each takes a matrix [N, K], and gives the tensors of its module and the weights that they stand for.
Codes are drawn at random where rounding would take longer to write.
"""

import json

import numpy as np
import torch

FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def fp8(weights, rng, block, name="weight_scale_inv", dtype=torch.float32, shape=None):
    n, k = np.indices(weights.shape)
    high, wide = (size or whole for size, whole in zip(block, weights.shape, strict=True))
    scales = rng.uniform(0.5, 2, (n.max() // high + 1, k.max() // wide + 1)) * 2.0**-8
    if dtype == torch.float8_e8m0fnu:
        scales = 2 ** np.round(np.log2(scales))
    stored = torch.tensor(scales).float().to(dtype)
    each = stored.float()[n // high, k // wide]
    codes = (weights / each).clamp(-448, 448).to(torch.float8_e4m3fn)
    tensors = {"weight": codes, name: stored if shape is None else stored.reshape(shape)}
    return tensors | {"input_scale": torch.tensor(0.1)}, codes.float() * each


def ministral_fp8(weights, rng):
    tensors, real = fp8(weights, rng, (None, None), dtype=torch.bfloat16, shape=())
    tensors["activation_scale"] = tensors.pop("input_scale").bfloat16()
    return tensors, real


def mxfp4(weights, rng):
    n, k = np.indices(weights.shape)
    codes = rng.integers(16, size=weights.shape)
    exponents = rng.integers(120, 123, (len(weights), k.max() // 32 + 1))
    tensors = {"weight": codes[:, 0::2] + 16 * codes[:, 1::2], "weight_scale": exponents}
    real = FP4[codes] * 2.0 ** (exponents[n, k // 32] - 127)
    return {name: torch.tensor(t, dtype=torch.uint8) for name, t in tensors.items()}, real


def words(nibbles, order=range(8)):
    """Along the last axis, nibble i of word c is element 8c + order[i]."""
    total = sum(
        nibbles[..., j::8].astype(np.uint32) << np.uint32(4 * i) for i, j in enumerate(order)
    )
    return torch.tensor(total.view(np.int32))


def integers(weights, rng, groups):
    outputs = len(weights)
    codes = rng.integers(16, size=weights.shape)
    zeros = rng.integers(6, 10, (groups.max() + 1, outputs))
    scales = rng.uniform(0.01, 0.025, zeros.shape).astype(np.float16)
    return (
        codes,
        zeros,
        torch.tensor(scales),
        (codes - zeros[groups].T) * scales[groups].T.astype(float),
    )


def awq(weights, rng, group_size):
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    codes, zeros, scales, real = integers(weights, rng, np.arange(weights.shape[1]) // group_size)
    return {"qweight": words(codes.T, order), "qzeros": words(zeros, order), "scales": scales}, real


def gptq(weights, rng, group_size, desc_act=False, v2=False):
    inputs = weights.shape[1]
    groups = (rng.permutation(inputs) if desc_act else np.arange(inputs)) // (group_size or inputs)
    codes, zeros, scales, real = integers(weights, rng, groups)
    return {
        "qweight": words(codes).T,
        "qzeros": words(zeros if v2 else zeros - 1),
        "scales": scales,
        "g_idx": torch.tensor(groups, dtype=torch.int32),
        "bias": torch.zeros(len(weights), dtype=torch.float16),
    }, real


def nf4(weights, rng, nested=False):
    count, blocks = weights.numel(), -(-weights.numel() // 64)
    levels, codes = np.sort(rng.uniform(-1, 1, 16)).astype("f4"), rng.integers(16, size=count)
    state = {
        "quant_type": "nf4",
        "blocksize": 64,
        "dtype": "bfloat16",
        "shape": list(weights.shape),
    }
    absmax = rng.uniform(0.05, 0.15, blocks).astype("f4")
    tensors = {
        "weight": (16 * codes[0::2] + codes[1::2]).astype("u1")[:, None],
        "weight.absmax": absmax,
    }
    if nested:
        state |= {"nested_blocksize": 32, "nested_offset": 0.1}
        inner, table = rng.integers(256, size=blocks), rng.uniform(-1, 1, 256).astype("f4")
        outer = rng.uniform(0.02, 0.05, -(-blocks // 32)).astype("f4")
        absmax = table[inner] * outer[np.arange(blocks) // 32] + 0.1
        tensors["weight.absmax"] = inner.astype("u1")
        tensors |= {"weight.nested_absmax": outer, "weight.nested_quant_map": table}
    tensors["weight.quant_map"] = levels
    tensors["weight.quant_state.bitsandbytes__nf4"] = np.frombuffer(
        json.dumps(state).encode(), "u1"
    )
    real = (levels[codes] * absmax[np.arange(count) // 64]).reshape(weights.shape)
    return {name: torch.tensor(t) for name, t in tensors.items()}, real


def quantise(tensors, *writers):
    """The checkpoint with its projections written by each writer in turn, and its float twin."""
    rng, stored, twin = np.random.default_rng(0), {}, dict(tensors)
    for turn, (name, weights) in enumerate(tensors.items()):
        writer = writers[turn % len(writers)]
        if not (writer and "proj" in name and weights.dim() == 2):
            stored[name] = weights
            continue
        module, real = writer(weights, rng)
        stored |= {name.removesuffix("weight") + key: t.contiguous() for key, t in module.items()}
        twin[name] = torch.as_tensor(real).float().contiguous()
    return stored, twin
