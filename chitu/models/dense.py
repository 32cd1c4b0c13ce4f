"""The Llama layout, which most dense models share: attention and a gated MLP in every layer."""

from chitu.layers.attention import Attention
from chitu.layers.linear import GatedMLP
from chitu.layers.norm import RMSNorm
from chitu.layers.rotary import Rotary
from chitu.models.architecture import Architecture
from chitu.models.decoder import Decoder, Layer
from chitu.ops.interface import Ops
from chitu.weights.parameters import Parameters


def dense_decoder(
    config: Architecture,
    ops: Ops,
    *,
    windows: list[int | None],
    qkv_bias: bool = False,
    out_bias: bool = False,
    mlp_bias: bool = False,
    head_norm: bool = False,
) -> Decoder:
    hidden, eps = config.hidden_size, config.rms_norm_eps
    rotary = Rotary(ops, config.rope_parameters, config.head_width)

    def layer(parameters: Parameters, window: int | None) -> Layer:
        attention = Attention(
            ops,
            parameters.under("self_attn"),
            rotary,
            hidden=hidden,
            heads=config.num_attention_heads,
            kv_heads=config.kv_heads,
            width=config.head_width,
            window=window,
            qkv_bias=qkv_bias,
            out_bias=out_bias,
            head_norm_eps=eps if head_norm else None,
        )
        return Layer(
            RMSNorm(ops, parameters.under("input_layernorm"), hidden, eps),
            attention,
            RMSNorm(ops, parameters.under("post_attention_layernorm"), hidden, eps),
            GatedMLP(ops, parameters.under("mlp"), hidden, config.intermediate_size, bias=mlp_bias),
        )

    root = Parameters()
    head = embedding = root.matrix({"model.embed_tokens.weight": config.vocab_size}, hidden)
    if config.tie_word_embeddings:
        root.tie("lm_head.weight", to="model.embed_tokens.weight")
    else:
        head = root.matrix({"lm_head.weight": config.vocab_size}, hidden)
    attention_width = (config.num_attention_heads + config.kv_heads) * config.head_width
    return Decoder(
        ops=ops,
        parameters=root,
        embedding=embedding,
        rotary=rotary,
        layers=[layer(root.under(f"model.layers.{i}"), w) for i, w in enumerate(windows)],
        final_norm=RMSNorm(ops, root.under("model.norm"), hidden, eps),
        head=head,
        vocab_size=config.vocab_size,
        context=config.rope_parameters.context(config.max_position_embeddings),
        activation_width=5 * hidden + 3 * attention_width + 2 * config.intermediate_size,
    )
