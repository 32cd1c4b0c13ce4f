"""The parts and tensor names that families share, which are Llama's."""

from collections.abc import Callable

from chitu.config.schema import Config
from chitu.layers.attention import Attention
from chitu.layers.linear import GatedMLP, gated_mlp
from chitu.layers.norm import RMSNorm
from chitu.layers.rotary import Rotary
from chitu.models.architecture import Architecture
from chitu.models.decoder import Decoder, FeedForward, Layer, Mixer, Stack
from chitu.ops.interface import Ops
from chitu.weights.parameters import Parameters

Blocks = Callable[[Parameters, int], tuple[Mixer, FeedForward]]  # of the layer with this number


class Builder:
    def __init__(self, config: Architecture, ops: Ops, settings: Config) -> None:
        self.config, self.ops, self.settings = config, ops, settings
        self.root = Parameters()
        self.rotary = Rotary(
            ops, config.rope_parameters, config.rotary_width, config.rotary_interleaved
        )

    def norm(self, parameters: Parameters, name: str) -> RMSNorm:
        config = self.config
        return RMSNorm(self.ops, parameters.under(name), config.hidden_size, config.rms_norm_eps)

    def attention(
        self,
        layer: Parameters,
        *,
        window: int | None = None,
        scale: float | None = None,
        qkv_bias: bool = False,
        out_bias: bool = False,
        head_norm: bool = False,
    ) -> Attention:
        config = self.config
        return Attention(
            self.ops,
            layer.under("self_attn"),
            self.rotary,
            hidden=config.hidden_size,
            heads=config.num_attention_heads,
            kv_heads=config.kv_heads,
            width=config.head_width,
            scale=scale or config.head_width**-0.5,
            window=window,
            qkv_bias=qkv_bias,
            out_bias=out_bias,
            head_norm_eps=config.rms_norm_eps if head_norm else None,
        )

    def mlp(
        self, parameters: Parameters, width: int | None = None, *, bias: bool = False
    ) -> GatedMLP:
        width = width or self.config.intermediate_size
        return gated_mlp(self.ops, parameters, self.config.hidden_size, width, bias=bias)

    def layer(self, blocks: Blocks, number: int) -> Layer:
        layer = self.root.under(f"model.layers.{number}")
        mixer, feed_forward = blocks(layer, number)
        return Layer(
            self.norm(layer, "input_layernorm"),
            mixer,
            self.norm(layer, "post_attention_layernorm"),
            feed_forward,
        )

    def decoder(self, blocks: Blocks, *, residual_scale: float = 1.0) -> Decoder:
        config, root = self.config, self.root
        table = (config.vocab_size, config.hidden_size)
        head = embedding = root.matrix("model.embed_tokens", *table, role="table")
        layers = [self.layer(blocks, number) for number in range(config.num_hidden_layers)]
        if config.tie_word_embeddings:
            root.tie("lm_head.weight", to=embedding.name)
        else:
            head = root.matrix("lm_head", *table, role="table")
        return Decoder(
            ops=self.ops,
            parameters=root,
            embedding=embedding,
            rotary=self.rotary,
            stack=Stack(layers, self.norm(root, "model.norm"), residual_scale),
            head=head,
            context=config.rope_parameters.context(config.max_position_embeddings),
        )
