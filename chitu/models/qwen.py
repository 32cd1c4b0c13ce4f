"""Qwen2, with biases on q, k and v, and Qwen3, with a norm on each head of q and k."""

from typing import Any

from chitu.models.architecture import Architecture, Count, parse
from chitu.models.decoder import Decoder
from chitu.models.dense import dense_decoder
from chitu.ops.interface import Ops


class Qwen2(Architecture, frozen=True, kw_only=True):
    use_sliding_window: bool = False
    sliding_window: int | None = 4096  # published configs set it, and leave it unused
    max_window_layers: int = 28  # despite the name, the number of leading layers without one

    def layer_windows(self) -> list[int | None]:
        window = self.sliding_window if self.use_sliding_window else None
        return self.windows(window, first_sliding=self.max_window_layers)


class Qwen3(Qwen2, frozen=True, kw_only=True):
    head_dim: Count | None = 128
    attention_bias: bool = False


def qwen2(raw: dict[str, Any], ops: Ops) -> Decoder:
    config = parse(raw, Qwen2)
    return dense_decoder(config, ops, windows=config.layer_windows(), qkv_bias=True)


def qwen3(raw: dict[str, Any], ops: Ops) -> Decoder:
    config = parse(raw, Qwen3)
    return dense_decoder(
        config,
        ops,
        windows=config.layer_windows(),
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        head_norm=True,
    )
