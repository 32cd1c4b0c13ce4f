"""A mixture of experts: route each token, run its experts, and combine their outputs."""

from dataclasses import replace

from torch import Tensor

from chitu.config.schema import Config
from chitu.errors import ChituError
from chitu.layers.linear import GatedMLP, Linear
from chitu.ops.interface import Ops, Routing
from chitu.weights.parameters import MatrixParameter, VectorParameter


class MixtureOfExperts:
    def __init__(
        self,
        ops: Ops,
        settings: Config,
        router: MatrixParameter,
        routing: Routing,
        experts: list[GatedMLP],
        *,
        bias: VectorParameter | None = None,
        shared: GatedMLP | None = None,
    ) -> None:
        """`bias` sways the router's choice. Every token goes through `shared` as well."""
        size, uneven = divmod(len(experts), routing.groups)
        reachable = size * min(routing.kept_groups, routing.groups)
        if uneven or routing.chosen > reachable or (size < 2 and reachable < len(experts)):
            raise ChituError(
                f"config.json can't choose {routing.chosen} of {len(experts)} experts from "
                f"{routing.kept_groups} of {routing.groups} groups"
            )
        if shared and settings.infer.fuse_shared_experts:
            routing, experts, shared = replace(routing, shared=True), [*experts, shared], None
        self.ops, self.bias, self.shared = ops, bias, shared
        self.router = Linear(ops, router)
        self.routing = replace(routing, balanced=settings.debug.force_moe_balance)
        self.matrices = [matrix for expert in experts for matrix in expert.matrices]
        self.working_width = (routing.chosen + 1) * (
            experts[-1].working_width + 2 * router.shape[1]
        )

    def __call__(self, x: Tensor, wanted: Tensor | None) -> Tensor:
        bias = self.bias.value if self.bias else None
        ids, weights = self.ops.route(self.router(x), bias, self.routing, wanted)
        y = self.ops.experts(x, ids, weights, [matrix.value for matrix in self.matrices])
        if self.shared:
            self.ops.add(self.shared(x, wanted), into=y)
        return y
