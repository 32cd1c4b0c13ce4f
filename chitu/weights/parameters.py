"""What a model declares of its weights. Declaring allocates nothing, so it also sizes a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

import torch
from torch import Tensor

from chitu.ops.types import Matrix

Shape = tuple[int, ...]

# A table is an embedding or a head. A plain matrix is too small or too sensitive to be quantised.
# A float32 one and its inputs are never rounded. In a router, a near-tie picks other experts.
Role = Literal["projection", "table", "plain", "float32"]


@dataclass(frozen=True)
class Shard:
    """A part of a checkpoint's matrix."""

    name: str
    shape: Shape  # of the whole tensor
    rows: range
    columns: range


@dataclass(eq=False)
class VectorParameter:
    """A norm's weight, a bias or the like. These are small, so they are always held in float32."""

    name: str
    shape: Shape  # in the checkpoint
    part: slice = field(default_factory=lambda: slice(None))  # that this rank holds
    prepare: Callable[[Tensor], Tensor] | None = None  # what is held, from that part
    choices: int = 0  # if it has integers, they are below this
    aliases: Sequence[str] = ()  # of a scale, which is 1 if the checkpoint has none of its names
    value: Tensor = field(init=False, repr=False)
    host_value: Tensor = field(init=False, repr=False)  # a step may read it without waiting

    def set(self, value: Tensor, device: torch.device) -> None:
        self.host_value, self.value = value, value.to(device)

    def held(self, stored: Tensor) -> Tensor:
        part = stored[self.part].to(torch.float32, copy=True)
        return self.prepare(part).contiguous() if self.prepare else part


@dataclass(eq=False)
class MatrixParameter:
    name: str
    shape: tuple[int, int]
    shards: Sequence[Shard]
    derive: Callable[..., Tensor] | None = None  # from the shards, unless it is just one
    role: Role = "projection"
    bias: VectorParameter | None = None
    expert_layer: int | None = None  # the number of its layer, if it is a routed expert's
    on_host: bool = False  # it is for the CPU kernels of a GPU rank
    value: Matrix = field(init=False, repr=False)

    def keep_outputs(self, part: range) -> Self:
        if len(part) < self.shape[0]:
            [shard], within = self.shards, slice(part.start, part.stop)
            self.shards = [Shard(shard.name, shard.shape, shard.rows[within], shard.columns)]
            self.shape = (len(part), self.shape[1])
            if self.bias:
                self.bias.part = within
        return self

    def keep_inputs(self, part: range) -> Self:
        """The ranks' products will be added up, so only the first adds the bias."""
        if len(part) < self.shape[1]:
            [shard], within = self.shards, slice(part.start, part.stop)
            self.shards = [Shard(shard.name, shard.shape, shard.rows, shard.columns[within])]
            self.shape = (self.shape[0], len(part))
            if self.bias and part.start:
                self.bias.part, self.bias = slice(0), None
        return self


@dataclass(frozen=True)
class Parameters:
    """A model's declarations, seen from one prefix of the checkpoint's names."""

    prefix: str = ""
    vectors: list[VectorParameter] = field(default_factory=list)
    matrices: list[MatrixParameter] = field(default_factory=list)
    ties: dict[str, str] = field(default_factory=dict)  # a second name -> the declared one
    unused: list[str] = field(default_factory=list)  # prefixes of tensors that may be left over
    dtypes: dict[str, str] = field(default_factory=dict)  # of tensors, where the config lists them

    def under(self, name: str) -> "Parameters":
        return Parameters(
            f"{self.prefix}{name}.",
            self.vectors,
            self.matrices,
            self.ties,
            self.unused,
            self.dtypes,
        )

    def vector(
        self,
        name: str,
        *shape: int,
        part: range | None = None,
        prepare: Callable[[Tensor], Tensor] | None = None,
        choices: int = 0,
    ) -> VectorParameter:
        within = slice(part.start, part.stop) if part else slice(None)
        self.vectors.append(VectorParameter(self.prefix + name, shape, within, prepare, choices))
        return self.vectors[-1]

    def scale(self, *names: str) -> VectorParameter:
        """One number: the largest that a checkpoint stores under any of these names, or else 1."""
        aliases = [self.prefix + name for name in names]
        self.vectors.append(VectorParameter(aliases[0], (1,), aliases=aliases))
        return self.vectors[-1]

    def matrix(
        self,
        module: str,
        outputs: int,
        inputs: int,
        *,
        bias: bool = False,
        role: Role = "projection",
    ) -> MatrixParameter:
        """The checkpoint's `module`.weight, as it is."""
        matrix = self.made_from(module, (outputs, inputs), [self.shard(module, (outputs, inputs))])
        matrix.role, matrix.bias = role, self.vector(f"{module}.bias", outputs) if bias else None
        return matrix

    def bare_matrix(self, name: str, outputs: int, inputs: int, role: Role) -> MatrixParameter:
        """One whose name doesn't end in .weight."""
        shard = Shard(self.prefix + name, (outputs, inputs), range(outputs), range(inputs))
        self.matrices.append(MatrixParameter(shard.name, (outputs, inputs), [shard], role=role))
        return self.matrices[-1]

    def shard(
        self, module: str, shape: Shape, rows: range | None = None, columns: range | None = None
    ) -> Shard:
        name = f"{self.prefix}{module}.weight"
        return Shard(name, shape, rows or range(shape[0]), columns or range(shape[-1]))

    def made_from(
        self,
        module: str,
        shape: tuple[int, int],
        shards: Sequence[Shard],
        derive: Callable[..., Tensor] | None = None,
    ) -> MatrixParameter:
        self.matrices.append(
            MatrixParameter(f"{self.prefix}{module}.weight", shape, shards, derive)
        )
        return self.matrices[-1]

    def part(self, module: str, shard: Shard) -> MatrixParameter:
        """A shard as it is, under a name of its own."""
        return self.made_from(module, (len(shard.rows), len(shard.columns)), [shard])

    def tie(self, name: str, to: str) -> None:
        self.ties[self.prefix + name] = self.prefix + to

    def leave(self, name: str) -> None:
        self.unused.append(f"{self.prefix}{name}.")
