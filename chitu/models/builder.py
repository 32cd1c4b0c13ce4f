"""Makes one rank's shard of the common layers, at a config's sizes and under a family's names."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any

from torch import Tensor

from chitu.checkpoint.pooling import Pipeline
from chitu.config.layout import Axis, Division, split_layers
from chitu.config.schema import Config
from chitu.distributed.group import Group, Ranks
from chitu.errors import ChituError
from chitu.layers.attention import Attention
from chitu.layers.blocks import Block, FeedForward, Mixer, PreNormBlock
from chitu.layers.linear import Embedding, Linear, LMHead
from chitu.layers.mlp import MLP, MLPNames, ParallelMLP
from chitu.layers.moe import FusedMoE
from chitu.layers.norm import LayerNorm, Norm, RMSNorm
from chitu.layers.pooler import Classifier, Pooler, Projection, YesNo
from chitu.layers.recurrent import Mamba2, MambaConfig
from chitu.layers.rotary import Rope, Rotary
from chitu.models.architecture import Architecture
from chitu.models.base import Decoder, LayerStack
from chitu.ops.reference import Ops
from chitu.ops.types import Routing
from chitu.weights.parameters import MatrixParameter, Parameters
from chitu.weights.tensors import Stored


@dataclass(frozen=True)
class BuildContext:
    """What a model is built for: a back end, the settings, and a rank."""

    ops: Ops
    settings: Config
    ranks: Ranks
    pipeline: Pipeline | None = None  # of a model that embeds or scores


class Builder:
    def __init__(self, config: Architecture, context: BuildContext) -> None:
        self.config, self.names, self.ops = config, config.names, context.ops
        self.settings, self.infer, self.ranks = (
            context.settings,
            context.settings.infer,
            context.ranks,
        )
        if self.infer.ep_size > 1 and not config.is_moe:
            raise ChituError("this model has no experts, so infer.ep_size must be 1")
        if config.is_encoder and not context.pipeline:
            raise ChituError(
                "an encoder, or a model with use_bidirectional_attention, can't generate: "
                "set models.task=embed"
            )
        self.root, self.pipeline = Parameters(), context.pipeline
        self.is_last_stage = self.ranks.group("pp").index == self.infer.pp_size - 1
        self.own_layers = self._own_layers()
        self._layer = self.config.num_hidden_layers  # that is being built; this one is MTP's
        self._rotaries: list[Rotary] = []
        self._divisions: dict[Division, None] = {}

    def decoder(
        self,
        block: Callable[[Parameters, int], Block],
        *,
        mtp: bool = False,
        classifier: Callable[[], Classifier] | None = None,
        **fields: Any,
    ) -> Decoder:
        """This pipeline stage's part of the model. `fields` are Decoder's optional ones.

        `block` is given a layer's parameters and its number. `mtp` says that the last stage will
        get an MTP layer, which needs the embedding. `classifier` makes the family's own head for
        scores, if the checkpoint has one.
        """
        config, names, root, own = self.config, self.names, self.root, self.own_layers
        layers = []
        for self._layer in own:
            layers.append(block(root.under(f"{names.layers}.{self._layer}"), self._layer))
        self._layer = config.num_hidden_layers
        self.ranks.layout.check(self._divisions)
        for number in (*range(own.start), *range(own.stop, config.num_hidden_layers)):
            root.leave(f"{names.layers}.{number}")
        first, last = own.start == 0, self.is_last_stage
        if names.final_norm and not last:
            root.leave(names.final_norm)
        final_norm = self.norm(root.under(names.final_norm)) if names.final_norm and last else None
        embedding, head = self._embedding_and_head(embeds=first or (last and mtp))
        context = config.rope_parameters.context(config.max_position_embeddings)
        if self.pipeline:
            cap, scale = fields.get("logit_soft_cap"), fields.get("logit_scale", 1.0)
            yes_no = YesNo(self.ops, head.table, scale, cap) if head else None
            fields["pooler"], head = self._pooler(self.pipeline, classifier, yes_no), None
            fields["adapt"] = partial(_with_prefix, names.embedding, fields.get("adapt", dict))
        return Decoder(
            ops=self.ops,
            ranks=self.ranks,
            parameters=root,
            embedding=embedding,
            position_embedding=self._position_embedding(needed=first),
            rotaries=self._rotaries,
            stack=LayerStack(self.ops, layers, final_norm, config.hidden_size),
            head=head,
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            has_experts=config.is_moe,
            context=context - config.first_position,
            lookahead=int(mtp),
            **fields,
        )

    def pre_norm_block(
        self, layer: Parameters, mixer: Mixer, mlp: FeedForward, *, scale: float = 1.0
    ) -> PreNormBlock:
        mixer_norm = self.norm(layer.under(self.names.mixer_norm))
        mlp_norm = self.norm(layer.under(self.names.mlp_norm))
        return PreNormBlock(mixer_norm, mixer, mlp_norm, mlp, scale)

    def norm(self, parameters: Parameters, width: int | None = None) -> Norm:
        """Of the family's kind, and by default of the hidden size."""
        config = self.config
        args = (self.ops, parameters, width or config.hidden_size, config.norm_eps)
        if config.norm_type == "layer":
            return LayerNorm(*args, bias=config.norms_have_bias)
        return RMSNorm(*args, offset=float(config.norm_type == "zero_centered_rms"))

    def rotary(
        self, rope: Rope | None = None, *, width: int | None = None, interleaved: bool = False
    ) -> Rotary:
        """By default of rope_parameters. Each has a table, so make it once for all its layers."""
        rope = rope or self.config.rope_parameters
        rope = rope.serving(self.infer.longest(self.config.max_position_embeddings))
        width = width or rope.width(self.config.head_size)
        if width % 2 or not width:
            raise ChituError(
                f"config.json is not supported: a head_dim of {width} can't be rotated in pairs"
            )
        self._rotaries.append(Rotary(self.ops, rope, width, interleaved))
        return self._rotaries[-1]

    def attention(
        self,
        parameters: Parameters,
        rotary: Rotary | None,
        *,
        head_dim: int | None = None,
        num_kv_heads: int | None = None,
        **options: Any,
    ) -> Attention:
        """Its sizes are by default the config's. `options` are Attention's."""
        config, num_kv_heads = self.config, num_kv_heads or self.config.num_kv_heads
        self.shard("tp", config.num_attention_heads, "attention heads")
        return Attention(
            self.ops,
            parameters,
            self.shard("tp", num_kv_heads, "key-value heads", repeats=True),
            hidden_size=config.hidden_size,
            num_heads=config.num_attention_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim or config.head_size,
            names=self.names.attention,
            rotary=rotary,
            causal=not config.is_encoder,
            kv_scales=config.may_have_kv_scales,
            **options,
        )

    def mamba(self, parameters: Parameters, sizes: MambaConfig) -> Mamba2:
        if sizes.num_heads % sizes.num_groups:
            raise ChituError("config.json is not supported: Mamba's groups must divide its heads")
        self.shard("tp", sizes.num_heads, "Mamba heads")
        tp = self.shard("tp", sizes.num_groups, "groups of Mamba heads", repeats=True)
        return Mamba2(self.ops, parameters, tp, sizes, self.config.norm_eps, self.infer.rewind)

    def mlp(self, parameters: Parameters, size: int | None = None, **options: Any) -> ParallelMLP:
        """By default of intermediate_size. `options` are those of `expert`."""
        size = size or self.config.intermediate_size
        axis: Axis = "stage" if self.config.is_moe else "tp"
        axis = "one" if self.infer.replicate_dense_mlp else axis
        self.shard(axis, size, "channels of an MLP")
        mlp = self.expert(parameters, size, **options)
        return ParallelMLP(self.ops, mlp, self.ranks.shard_group(axis))

    def expert(
        self,
        parameters: Parameters,
        size: int,
        *,
        bias: bool = False,
        limit: float = inf,
        names: MLPNames | None = None,
        hidden_size: int | None = None,
    ) -> MLP:
        """An MLP that is not sharded yet."""
        return MLP(
            self.ops,
            parameters,
            hidden_size or self.config.hidden_size,
            size,
            activation=self.config.activation,
            names=names or self.names.mlp,
            bias=bias,
            limit=limit,
        )

    def moe(
        self,
        parameters: Parameters,
        num_experts: int,
        size: int,
        routing: Routing,
        *,
        router: str = "gate",
        router_bias: bool = False,
        expert: Callable[[Parameters, int], MLP] | None = None,
        shared: MLP | None = None,
        **options: Any,
    ) -> FusedMoE:
        """Experts of this intermediate size, under experts.NUMBER. `options` are FusedMoE's.

        `expert` makes each one, and is by default the method of that name.
        """
        shape, expert = (num_experts, self.config.hidden_size), expert or self.expert
        gate = parameters.matrix(router, *shape, bias=router_bias, role="float32")
        own = self.shard("ep", num_experts, "experts").shard(num_experts)
        for number in (*range(own.start), *range(own.stop, num_experts)):
            parameters.leave(f"experts.{number}")
        experts = [expert(parameters.under(f"experts.{e}"), size) for e in own]
        for matrix in (matrix for mlp in experts for matrix in mlp.matrices):
            matrix.expert_layer, matrix.on_host = (
                self._layer,
                self.infer.experts_on_cpu(self._layer),
            )
        self.shard("etp", size, "channels of an expert")
        if shared and not self.infer.fuse_shared_experts:
            self.shard("tp", shared.intermediate_size, "channels of the shared expert")
        return FusedMoE(
            self.ops, self.settings, self.ranks, gate, routing, experts, shared=shared, **options
        )

    def mtp_projection(
        self, parameters: Parameters, embedding_norm: str, hidden_norm: str, projection: str
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """The usual input of an MTP layer: projection([norm(embedding) | norm(hidden state)])."""
        enorm, hnorm = (self.norm(parameters.under(name)) for name in (embedding_norm, hidden_norm))
        size = self.config.hidden_size
        project = Linear(self.ops, parameters.matrix(projection, size, 2 * size))
        return lambda embedding, hidden: project(self.ops.concat(enorm(embedding), hnorm(hidden)))

    def shard(self, axis: Axis, total: int, what: str, *, repeats: bool = False) -> Group:
        """The group that shards `total` of `what`, which `repeats` if there are too few.

        `decoder` checks all such sizes together, so that an error can suggest a layout that fits.
        """
        self._divisions[Division(axis, total, what, repeats)] = None
        return self.ranks.group(axis)

    def projection(
        self, module: str, outputs: int, activation: str = "Identity", *, bias: bool = True
    ) -> Projection:
        """A classifier's layer, on a vector of the hidden size."""
        shape = (outputs, self.config.hidden_size)
        matrix = self.root.matrix(module, *shape, bias=bias, role="float32")
        return Projection(self.ops, matrix, activation)

    def _pooler(
        self, pipeline: Pipeline, classifier: Callable[[], Classifier] | None, yes_no: YesNo | None
    ) -> Pooler:
        head = Classifier("lasttoken", [yes_no]) if yes_no else None
        if not pipeline.classifies:
            self.root.leave("score")
        elif classifier:
            head = classifier()
        else:
            head = Classifier("lasttoken", [self.projection("score", 1, bias=False)])
        return Pooler(self.ops, self.root, pipeline, self.config.hidden_size, head)

    def _own_layers(self) -> range:
        config = self.config
        layer = 4 * config.hidden_size + 3 * config.intermediate_size  # roughly, over hidden_size
        head = config.vocab_size / layer / 2  # half, as prompts don't pass through it
        stages = split_layers(self.infer, config.num_hidden_layers, head, config.unparted_layers)
        return stages[self.ranks.group("pp").index]

    def _embedding_and_head(self, *, embeds: bool) -> tuple[Embedding | None, LMHead | None]:
        config, names, root, size = self.config, self.names, self.root, self.config.vocab_size
        tied = config.tie_word_embeddings
        last = self.is_last_stage and (not self.pipeline or self.pipeline.yes_no)

        def table(module: str, axis: Axis, needed: bool) -> MatrixParameter | None:
            if not needed:
                root.leave(module)
                return None
            whole = root.matrix(module, size, config.hidden_size, role=config.table_role)
            return whole.keep_outputs(self.ranks.group(axis).shard(size))

        axis: Axis = "tp" if tied or self.infer.dp_local_head else "stage"
        inputs = table(names.embedding, "tp", embeds or (tied and last))
        outputs = inputs if tied else table(names.head, axis, last)
        if tied:
            root.tie(f"{names.head}.weight", to=f"{names.embedding}.weight")
        shards = self.ranks.shard_group(axis)
        return (
            Embedding(self.ops, inputs, size, self.ranks.group("tp")) if inputs else None,
            LMHead(self.ops, outputs, size, shards) if outputs and last else None,
        )

    def _position_embedding(self, *, needed: bool) -> Embedding | None:
        module, size = self.names.position_embedding, self.config.max_position_embeddings
        if not module:
            return None
        if not needed:
            self.root.leave(module)
            return None
        table = self.root.matrix(module, size, self.config.hidden_size, role="plain")
        return Embedding(self.ops, table, size, Group(), self.config.first_position)


def _with_prefix(embedding: str, adapt: Callable[[Stored], Stored], stored: Stored) -> Stored:
    """A model that is saved without a head lacks the first part of its tensors' names."""
    stored, (prefix, _, rest) = adapt(stored), embedding.partition(".")
    if not any(name.startswith(f"{rest}.") for name in stored):
        return stored
    return {f"{prefix}.{name}": tensor for name, tensor in stored.items()}
