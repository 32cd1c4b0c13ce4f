"""The parts and tensor names that families share, which are Llama's, and which rank gets what."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from chitu.config.layout import Axis, Division, split_layers
from chitu.config.schema import Config
from chitu.distributed.group import Group, Ranks
from chitu.errors import ChituError
from chitu.layers.attention import Attention
from chitu.layers.compressed import CompressedAttention, CompressedSizes
from chitu.layers.delta_net import DeltaNet, DeltaSizes
from chitu.layers.indexer import TokenIndexer
from chitu.layers.linear import DenseFeedForward, Embedding, GatedMLP, Head, Linear, gated_mlp
from chitu.layers.mla import FORMS, LatentAttention, MLAConfig
from chitu.layers.moe import MixtureOfExperts
from chitu.layers.norm import RMSNorm
from chitu.layers.rotary import Rotary
from chitu.models.architecture import Architecture
from chitu.models.base import Decoder, FeedForward, Layer, Mixer, Stack
from chitu.ops.interface import Ops, Routing
from chitu.weights.parameters import MatrixParameter, Parameters, VectorParameter

Blocks = Callable[[Parameters, int], tuple[Mixer, FeedForward]]  # of the layer with this number


@dataclass(frozen=True)
class Target:
    """What a model is built for."""

    ops: Ops
    settings: Config
    ranks: Ranks


@dataclass(frozen=True, kw_only=True)
class Names:
    """Of the modules that every model has."""

    embedding: str = "model.embed_tokens"
    layers: str = "model.layers"
    mixer_norm: str = "input_layernorm"
    feed_forward_norm: str = "post_attention_layernorm"
    final_norm: str = "model.norm"
    head: str = "lm_head"


class Builder:
    def __init__(self, config: Architecture, target: Target, names: Names | None = None) -> None:
        self.names = names or Names()
        self.config, self.ops, self.ranks = config, target.ops, target.ranks
        self.settings, self.infer = target.settings, target.settings.infer
        if self.infer.ep_size > 1 and not config.has_experts:
            raise ChituError("this model has no experts, so infer.ep_size must be 1")
        self.root = Parameters()
        self.rotary = Rotary(
            self.ops, config.rope_parameters, config.rotary_width, config.rotary_interleaved
        )
        self.is_last_stage = self.ranks.group("pp").index == self.infer.pp_size - 1
        self._divisions: dict[Division, None] = {}

    def norm(self, parameters: Parameters, name: str) -> RMSNorm:
        return self._norm(parameters.under(name), self.config.hidden_size)

    def attention(
        self,
        layer: Parameters,
        *,
        window: int | None = None,
        scale: float | None = None,
        qkv_bias: bool = False,
        out_bias: bool = False,
        head_norm: bool = False,
        gated: bool = False,
    ) -> Attention:
        config = self.config
        self._divide("tp", config.num_attention_heads, "attention heads")
        return Attention(
            self.ops,
            layer.under("self_attn"),
            self.rotary,
            self._divide("tp", config.kv_heads, "key-value heads", repeats=True),
            hidden=config.hidden_size,
            heads=config.num_attention_heads,
            kv_heads=config.kv_heads,
            width=config.head_width,
            scale=scale or config.head_width**-0.5,
            window=window,
            qkv_bias=qkv_bias,
            out_bias=out_bias,
            head_norm=self._norm if head_norm else None,
            gated=gated,
        )

    def latent_attention(
        self, layer: Parameters, widths: MLAConfig, scale: float, indexer: TokenIndexer | None
    ) -> LatentAttention:
        form, group = (
            FORMS[self.infer.mla_mode],
            self._divide("tp", widths.heads, "attention heads"),
        )
        parameters, eps = layer.under("self_attn"), self.config.rms_norm_eps
        return form(self.ops, parameters, self.rotary, group, widths, scale, eps, indexer)

    def delta_net(self, parameters: Parameters, sizes: DeltaSizes) -> DeltaNet:
        group, eps = self._divide("tp", sizes.key_heads, "key heads"), self.config.rms_norm_eps
        return DeltaNet(self.ops, parameters, group, sizes, eps, self.infer.rewind)

    def compressed_attention(
        self, parameters: Parameters, rotary: Rotary, sizes: CompressedSizes
    ) -> CompressedAttention:
        group = self._divide("tp", sizes.out_groups, "groups of attention heads")
        return CompressedAttention(self.ops, parameters, rotary, group, sizes)

    def mlp(self, parameters: Parameters, *, bias: bool = False) -> FeedForward:
        config = self.config
        axis: Axis = "stage" if config.has_experts else "tp"
        axis = "one" if self.infer.replicate_dense_mlp else axis
        self._divide(axis, config.intermediate_size, "channels of an MLP")
        sizes = (config.hidden_size, config.intermediate_size)
        mlp = gated_mlp(self.ops, parameters, *sizes, bias=bias)
        return DenseFeedForward(self.ops, mlp, self.ranks.team(axis))

    def expert(self, parameters: Parameters, width: int) -> GatedMLP:
        return gated_mlp(self.ops, parameters, self.config.hidden_size, width)

    def mixture(
        self,
        parameters: Parameters,
        router: MatrixParameter,
        routing: Routing,
        expert: Callable[[int], GatedMLP],
        *,
        bias: VectorParameter | None = None,
        fixed: VectorParameter | None = None,
        shared: GatedMLP | None = None,
        shared_gate: MatrixParameter | None = None,
    ) -> FeedForward:
        """`expert` declares the one with this number, under experts.NUMBER."""
        count = router.shape[0]
        held = self._divide("ep", count, "experts").shard(count)
        for number in (*range(held.start), *range(held.stop, count)):
            parameters.leave(f"experts.{number}")
        experts = [expert(number) for number in held]
        self._divide("etp", experts[0].width, "channels of an expert")
        if shared and not self.infer.fuse_shared_experts:
            self._divide("tp", shared.width, "channels of the shared expert")
        return MixtureOfExperts(
            self.ops,
            self.settings,
            self.ranks,
            router,
            routing,
            experts,
            bias=bias,
            fixed=fixed,
            shared=shared,
            shared_gate=shared_gate,
        )

    def under_layer(self, number: int) -> Parameters:
        return self.root.under(f"{self.names.layers}.{number}")

    def layer(self, blocks: Blocks, number: int, layer: Parameters | None = None) -> Layer:
        layer = layer or self.under_layer(number)
        mixer, feed_forward = blocks(layer, number)
        return Layer(
            self.norm(layer, self.names.mixer_norm),
            mixer,
            self.norm(layer, self.names.feed_forward_norm),
            feed_forward,
        )

    def side_by_side(
        self, parameters: Parameters, embedding_norm: str, hidden_norm: str, projection: str
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """The usual way into an MTP layer."""
        first, second = self.norm(parameters, embedding_norm), self.norm(parameters, hidden_norm)
        size = self.config.hidden_size
        project = Linear(self.ops, parameters.matrix(projection, size, 2 * size))
        return lambda embedding, hidden: project(self.ops.concat(first(embedding), second(hidden)))

    def decoder(
        self, blocks: Blocks, *, residual_scale: float = 1.0, predicts: bool = False
    ) -> Decoder:
        """`predicts` says that the last stage will get an MTP layer, which needs the embedding."""
        config, root, last = self.config, self.root, self.is_last_stage
        own = self.own_layers()
        layers = [self.layer(blocks, number) for number in own]
        self.ranks.layout.check(self._divisions)
        for number in (*range(own.start), *range(own.stop, config.num_hidden_layers)):
            root.leave(f"{self.names.layers}.{number}")
        if not last:
            root.leave(self.names.final_norm)
        final_norm = self.norm(root, self.names.final_norm) if last else None
        embedding, head = self._tables(embeds=own.start == 0 or (last and predicts))
        return Decoder(
            ops=self.ops,
            ranks=self.ranks,
            parameters=root,
            embedding=embedding,
            rotaries=[self.rotary],
            stack=Stack(self.ops, layers, final_norm, residual_scale),
            head=head,
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            has_experts=config.has_experts,
            context=config.rope_parameters.context(config.max_position_embeddings),
            lookahead=int(predicts),
        )

    def own_layers(self) -> range:
        config = self.config
        layer = 4 * config.hidden_size + 3 * config.intermediate_size  # roughly, over hidden_size
        head = config.vocab_size / layer / 2  # half, as prompts don't pass through it
        stages = split_layers(self.infer, config.num_hidden_layers, head)
        return stages[self.ranks.group("pp").index]

    def _norm(self, parameters: Parameters, width: int) -> RMSNorm:
        config = self.config
        return RMSNorm(self.ops, parameters, width, config.rms_norm_eps, config.norm_offset)

    def _tables(self, *, embeds: bool) -> tuple[Embedding | None, Head | None]:
        config, root, size = self.config, self.root, self.config.vocab_size
        tied, last = config.tie_word_embeddings, self.is_last_stage

        def table(module: str, axis: Axis, needed: bool) -> MatrixParameter | None:
            if not needed:
                root.leave(module)
                return None
            whole = root.matrix(module, size, config.hidden_size, role="table")
            return whole.keep_outputs(self.ranks.group(axis).shard(size))

        axis: Axis = "tp" if tied or self.infer.dp_local_head else "stage"
        inputs = table(self.names.embedding, "tp", embeds or (tied and last))
        outputs = inputs if tied else table(self.names.head, axis, last)
        if tied:
            root.tie(f"{self.names.head}.weight", to=f"{self.names.embedding}.weight")
        return (
            Embedding(self.ops, inputs, size, self.ranks.group("tp")) if inputs else None,
            Head(self.ops, outputs, size, self.ranks.team(axis)) if outputs and last else None,
        )

    def _divide(self, axis: Axis, total: int, what: str, *, repeats: bool = False) -> Group:
        """The group that splits it. Whether it can is checked for all at once, to advise well."""
        self._divisions[Division(axis, total, what, repeats)] = None
        return self.ranks.group(axis)
