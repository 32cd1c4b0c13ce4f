"""Vision towers, which turn an image into the embeddings of its tokens.

A tower has parameters of its own, so the language model is the same with it and without it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from math import isqrt, prod
from typing import Annotated, ClassVar, Literal, TypeVar

import msgspec
import torch
from msgspec import Meta, Struct
from torch import Tensor
from torch.nn import functional

from chitu.layers.attention import AttentionNames
from chitu.layers.linear import Linear
from chitu.layers.mlp import MLPNames
from chitu.layers.norm import LayerNorm, RMSNorm
from chitu.layers.rotary import DefaultRope, Rotary
from chitu.layers.vision import VisionEncoder, VisionNames, by_token, patches_of
from chitu.models.architecture import ACTIVATIONS, Count, Eps, Json, section
from chitu.ops.reference import Ops
from chitu.protocol.messages import ImageSpec
from chitu.weights.loader import renamed
from chitu.weights.parameters import Parameters
from chitu.weights.tensors import Stored

T = TypeVar("T")
_Token = Annotated[int, Meta(ge=0)]
_HiddenAct = Literal["gelu", "gelu_pytorch_tanh"]

_SIGLIP = VisionNames(
    layers="encoder.layers",
    norms=("layer_norm1", "layer_norm2"),
    attention="self_attn",
    projections=AttentionNames(out="out_proj"),
    mlp=MLPNames(None, "fc1", "fc2"),
)
_QWEN = VisionNames(
    layers="blocks",
    norms=("norm1", "norm2"),
    attention="attn",
    projections=AttentionNames(qkv="qkv", out="proj"),
    mlp=MLPNames(None, "linear_fc1", "linear_fc2"),
)


class Tower(ABC):
    prefixes: ClassVar[tuple[str, ...]]  # of its tensors, once they are adapted

    parameters: Parameters
    spec: ImageSpec
    encoder: VisionEncoder
    merge: int  # a token stands for a square of this many patches a side
    depth = 1  # outputs for a token: its embedding, then an addition after each of the first layers
    # Of the language model's rotary frequencies, how many follow time, height and width.
    mrope_section: tuple[int, int, int] | None = None

    @abstractmethod
    def __call__(self, pixels: Tensor, dtype: torch.dtype) -> Iterator[Tensor | None]:
        """[3, height, width] to [depth, tokens, hidden size]. `dtype` is the model's.

        It pauses with None after each of the encoder's layers, and then gives the result.
        A paused image can't be resumed once another has begun.
        """

    @property
    def working_width(self) -> int:
        """Activations that it holds for a token at once, at most."""
        return self.merge**2 * self.encoder.working_width

    def adapt(self, stored: Stored) -> Stored:
        """Gives a checkpoint's tensors their declared form. A convolution becomes a matrix."""
        return stored | {
            name: tensor.mapped(torch.clone, (tensor.shape[0], prod(tensor.shape[1:])))
            for name, tensor in stored.items()
            if "patch_embed" in name and len(tensor.shape) > 2
        }


class _SiglipConfig(Struct, frozen=True):
    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    num_channels: Literal[3] = 3
    image_size: Count = 224
    patch_size: Count = 16
    hidden_act: _HiddenAct = "gelu_pytorch_tanh"
    layer_norm_eps: Eps = 1e-6

    @property
    def side(self) -> int:
        """In patches."""
        return self.image_size // self.patch_size


class _Siglip:
    """Square images of one size, with a learned embedding for each place."""

    def __init__(
        self, ops: Ops, parameters: Parameters, config: _SiglipConfig, merge: int, places: Tensor
    ) -> None:
        """`places` has the row, and the column, of the embedding for each of a side's patches."""
        if not merge or config.image_size % (config.patch_size * merge):
            raise msgspec.ValidationError("image_size is not a whole number of tokens")
        self._ops, self._size, self._merge = ops, config.patch_size, merge
        width, side, own = config.hidden_size, config.side, parameters.under("embeddings")
        self._embed = Linear(
            ops, own.matrix("patch_embedding", width, 3 * self._size**2, bias=True)
        )
        order = by_token(places[:, None] * side + places, merge)
        self._positions = own.vector(
            "position_embedding.weight", side**2, width, prepare=lambda table: table[order]
        )
        self.encoder = VisionEncoder(
            ops,
            parameters,
            _SIGLIP,
            depth=config.num_hidden_layers,
            width=width,
            num_heads=config.num_attention_heads,
            intermediate_size=config.intermediate_size,
            activation=ACTIVATIONS[config.hidden_act],
            eps=config.layer_norm_eps,
        )
        self._norm = LayerNorm(
            ops, parameters.under("post_layernorm"), width, config.layer_norm_eps
        )
        parameters.leave("head")

    def __call__(self, pixels: Tensor, dtype: torch.dtype) -> Generator[None, None, Tensor]:
        """[tokens, a token's patches, width]"""
        x = self._embed(patches_of(pixels, self._size, self._merge).flatten(1).to(self._ops.dtype))
        self._ops.add(self._positions.value, into=x)
        for _ in self.encoder(x, dtype):  # it changes x in place
            yield None
        return self._norm(x).view(-1, self._merge**2, x.shape[1])


class Idefics3Tower(Tower):
    """SigLIP, and a projection of each square of patches."""

    prefixes = ("model.vision_model.", "model.connector.")

    def __init__(self, ops: Ops, raw: Json, hidden_size: int, max_tokens: int) -> None:
        defaults = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
        config = msgspec.convert(defaults | section(raw, "vision_config"), _SiglipConfig)
        merge, side = _setting(raw, "scale_factor", Count, 2), config.side
        self.parameters = root = Parameters()
        # transformers finds a patch's place by comparing fractions, whose rounding matters.
        fractions = torch.arange(side).float() * (1 / torch.tensor(side))
        places = torch.bucketize(fractions, torch.arange(1 / side, 1.0, 1 / side), right=True)
        self._siglip = _Siglip(ops, root.under("model.vision_model"), config, merge, places)
        sizes = (hidden_size, config.hidden_size * merge**2)
        self._project = Linear(ops, root.matrix("model.connector.modality_projection.proj", *sizes))
        self.encoder, self.merge = self._siglip.encoder, merge
        self.spec = ImageSpec(
            processor="idefics3",
            token=_setting(raw, "image_token_id", _Token, 128257),
            cell=config.patch_size * merge,
            side=config.image_size,
            max_tokens=(side // merge) ** 2,
        )

    def __call__(self, pixels: Tensor, dtype: torch.dtype) -> Iterator[Tensor | None]:
        patches = yield from self._siglip(pixels, dtype)
        yield self._project(patches.flatten(1))[None]


class Gemma3Tower(Tower):
    """SigLIP, and a projection of the mean of each square of patches."""

    prefixes = ("model.vision_tower.", "model.multi_modal_projector.")

    def __init__(self, ops: Ops, raw: Json, hidden_size: int, max_tokens: int) -> None:
        config = msgspec.convert(section(raw, "vision_config"), _SiglipConfig)
        tokens = _setting(raw, "mm_tokens_per_image", Count, 256)
        merge, width = config.side // isqrt(tokens), config.hidden_size
        if tokens * merge**2 != config.side**2:
            raise msgspec.ValidationError("mm_tokens_per_image does not divide the patches")
        if tokens > _setting(raw, "sliding_window", Count, 4096):
            raise msgspec.ValidationError("mm_tokens_per_image exceeds sliding_window")
        self.parameters = root = Parameters()
        places, own = torch.arange(config.side), root.under("model.multi_modal_projector")
        self._siglip = _Siglip(ops, root.under("model.vision_tower"), config, merge, places)
        eps = config.layer_norm_eps
        self._norm = RMSNorm(ops, own.under("mm_soft_emb_norm"), width, eps, offset=1.0)
        projection = own.bare_matrix("mm_input_projection_weight", hidden_size, width, "plain")
        self._project = Linear(ops, projection)
        self.encoder, self.merge = self._siglip.encoder, merge
        self.spec = ImageSpec(
            processor="gemma3",
            token=_setting(raw, "image_token_index", _Token, 262144),
            cell=config.patch_size * merge,
            side=config.image_size,
            max_tokens=tokens,
            bidirectional=True,
        )

    def __call__(self, pixels: Tensor, dtype: torch.dtype) -> Iterator[Tensor | None]:
        patches = yield from self._siglip(pixels, dtype)
        first, *others = patches.float().unbind(1)
        mean = sum(others, first) / (1 + len(others))  # in one order, for any number of threads
        yield self._project(self._norm(mean.to(patches.dtype)))[None]

    def adapt(self, stored: Stored) -> Stored:
        older = {r"^(?=vision_tower|multi_modal)": "model.", r"(?<=tower\.)vision_model\.": ""}
        stored = super().adapt(renamed(stored, older))
        return stored | {
            name: tensor.mapped(torch.t, tensor.shape[::-1])
            for name, tensor in stored.items()
            if name.endswith("mm_input_projection_weight")
        }


class _QwenConfig(Struct, frozen=True):
    depth: Count = 27
    hidden_size: Count = 1152
    hidden_act: _HiddenAct = "gelu_pytorch_tanh"
    intermediate_size: Count = 4304
    num_heads: Count = 16
    in_channels: Literal[3] = 3
    patch_size: Count = 16
    spatial_merge_size: Count = 2
    temporal_patch_size: Count = 2
    num_position_embeddings: Count = 2304
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)


class Qwen3VLTower(Tower):
    """Images of any shape. Some of its blocks also feed the language model's first layers."""

    prefixes = ("model.visual.",)
    has_deepstack = True
    default_section, default_token = (24, 20, 20), 151655

    def __init__(self, ops: Ops, raw: Json, hidden_size: int, max_tokens: int) -> None:
        vision = section(raw, "vision_config")
        self._ops, self._config = ops, (config := msgspec.convert(vision, _QwenConfig))
        self.parameters = Parameters()
        own, width = self.parameters.under("model.visual"), config.hidden_size
        merge, head_dim = config.spatial_merge_size, width // config.num_heads
        if head_dim % 4:
            raise msgspec.ValidationError("its heads can't be rotated along two axes")
        inputs = 3 * config.temporal_patch_size * config.patch_size**2
        self._embed = Linear(ops, own.matrix("patch_embed.proj", width, inputs, bias=True))
        self._positions = own.vector("pos_embed.weight", config.num_position_embeddings, width)
        theta = _setting(section(vision, "rope_parameters"), "rope_theta", float, 1e4)
        self._rotary = Rotary(ops, DefaultRope(rope_theta=theta), head_dim, interleaved=False)
        self.encoder = VisionEncoder(
            ops,
            own,
            _QWEN,
            depth=config.depth,
            width=width,
            num_heads=config.num_heads,
            intermediate_size=config.intermediate_size,
            activation=ACTIVATIONS[config.hidden_act],
            eps=1e-6,
            rotary=self._rotary,
        )
        size = width * merge**2

        def merger(parameters: Parameters, normed: int) -> Callable[[Tensor], Tensor]:
            norm = LayerNorm(ops, parameters.under("norm"), normed, 1e-6)
            up = parameters.matrix("linear_fc1", size, size, bias=True)
            down = Linear(ops, parameters.matrix("linear_fc2", hidden_size, size, bias=True))
            return lambda x: down(
                ops.linear(norm(x.view(-1, normed)).view(-1, size), [up.value], "gelu")
            )

        self._merger = merger(own.under("merger"), width)
        self._deepstack = {
            block: merger(own.under(f"deepstack_merger_list.{i}"), size)
            for i, block in enumerate(config.deepstack_visual_indexes if self.has_deepstack else ())
            if block < config.depth
        }
        self.depth = 1 + len(self._deepstack)
        rope = section(raw, "rope_scaling") | section(raw, "rope_parameters")
        self.mrope_section = _setting(
            rope, "mrope_section", tuple[int, int, int], self.default_section
        )
        self.merge = merge
        self.spec = ImageSpec(
            processor="qwen2_vl",
            token=_setting(raw, "image_token_id", _Token, self.default_token),
            cell=config.patch_size * merge,
            max_tokens=max_tokens,
        )

    def __call__(self, pixels: Tensor, dtype: torch.dtype) -> Iterator[Tensor | None]:
        config, merge = self._config, self._config.spatial_merge_size
        grid = [length // config.patch_size for length in pixels.shape[1:]]
        # An image is a video of equal frames.
        frames = patches_of(pixels, config.patch_size, merge).repeat(
            1, 1, config.temporal_patch_size
        )
        x = self._embed(frames.flatten(1).to(self._ops.dtype))
        self._ops.add(by_token(self._stretched_positions(*grid), merge), into=x)
        places = torch.stack(torch.meshgrid(*map(torch.arange, grid), indexing="ij"), dim=2)
        frequencies = self._rotary.rope.frequencies(self._rotary.width // 2)
        angles = (by_token(places, merge)[..., None] * frequencies).flatten(1)
        table = torch.cat([angles.cos(), angles.sin()], dim=1)  # by patch
        self._rotary.table, additions = self._ops.device.upload(table.numpy()), []
        for block, stream in enumerate(self.encoder(x, dtype)):
            if block in self._deepstack:
                additions.append(self._deepstack[block](stream))
            yield None
        yield torch.stack([self._merger(x), *additions])  # the blocks have changed x in place

    def _stretched_positions(self, height: int, width: int) -> Tensor:
        table = self._positions.value
        square = table.unflatten(0, (isqrt(len(table)), -1)).permute(2, 0, 1)[None]
        grid = functional.interpolate(square, (height, width), mode="bilinear", align_corners=True)
        return grid[0].permute(1, 2, 0)


class Qwen35Tower(Qwen3VLTower):
    has_deepstack = False
    default_section, default_token = (11, 11, 10), 248056


# By model_type. Each takes ops, config.json, the hidden size, and a limit for images of any shape.
TOWERS: dict[str, Callable[[Ops, Json, int, int], Tower]] = {
    "gemma3": Gemma3Tower,
    "idefics3": Idefics3Tower,
    "qwen3_5": Qwen35Tower,
    "qwen3_5_moe": Qwen35Tower,
    "qwen3_vl": Qwen3VLTower,
}


def _setting(raw: Json, key: str, kind: object, default: T) -> T:
    try:
        value: T = msgspec.convert(raw.get(key, default), kind)
    except msgspec.ValidationError as error:
        raise msgspec.ValidationError(f"{key}: {error}") from None
    return value
