"""This node's part of a recipe's cluster."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from chitu.cluster.inputs import Inputs
from chitu.cluster.launch import (
    as_router,
    as_worker,
    check_sharing,
    run_locally,
    run_router,
    run_workers,
)
from chitu.config.layout import Layout
from chitu.config.rules import apply_rules
from chitu.config.schema import Address, Config
from chitu.errors import ChituError
from chitu.sockets import address

RENDEZVOUS = 100  # ports above a worker's own


def plan_node(prefill: Config, decode: Config, inputs: Inputs) -> Callable[[], None]:
    """Checks that the workers suit the nodes, and gives the call that runs this one's part.

    Workers take the nodes in turn, prefill first. Node 0 has the router too.
    """
    reading, decoding = [prefill] * inputs.number("xP"), [decode] * inputs.number("yD")
    hosts, node = inputs.text("IPADDRS").replace(",", " ").split(), inputs.number("NODE_RANK")
    if node >= max(len(hosts), 1):
        raise ChituError(f"NODE_RANK is {node}, and IPADDRS lists {len(hosts)} nodes")
    if len(hosts) < 2:
        check_sharing([prefill, decode])
        return partial(run_locally, decode, decoding, reading)
    hosts[0] = inputs.text("NODE0_ADDR") or hosts[0]
    workers = [*reading, *decoding]
    spans = [-(-Layout.of(each.infer).world // inputs.number("GPUS_PER_NODE")) for each in workers]
    if sum(spans) != len(hosts):
        raise ChituError(f"these workers need {sum(spans)} nodes, and IPADDRS lists {len(hosts)}")
    addresses, own = [], []
    for number, (config, span) in enumerate(zip(workers, spans, strict=True)):
        first = sum(spans[:number])
        head = Address(host=hosts[first], port=config.dp_config.scheduler_base_port + number)
        addresses.append(head)
        if first <= node < first + span:
            own.append(as_worker(_spread(config, span, node - first, head), head, splits=True))
    if node:
        return partial(run_workers, own)
    router = as_router(decode, addresses[len(reading) :], addresses[: len(reading)])
    return partial(run_router, router, own)


def _spread(config: Config, nodes: int, node: int, head: Address) -> Config:
    if nodes == 1:
        return config
    meeting = address(head.host, head.port + RENDEZVOUS)
    infer = replace(config.infer, num_nodes=nodes, node_rank=node, rendezvous=meeting)
    return apply_rules(replace(config, infer=infer))
