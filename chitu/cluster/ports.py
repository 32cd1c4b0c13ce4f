"""The ports of a cluster that runs on one machine."""

import random
import socket
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain

from chitu.config.schema import Config

# Below those that the system gives to outgoing connections, so a worker can come back to its own.
SPARE_PORTS = range(22000, 29000)


def choose_ports(front: Config, workers: Sequence[Config], offered: Sequence[int]) -> list[int]:
    """For tokens, for stats, and for each worker. Those that a config changes are as it says."""

    def configured(front: Config, workers: Sequence[Config]) -> list[int]:
        router = front.dp_config.router
        own = (each.dp_config.scheduler_base_port + n for n, each in enumerate(workers))
        return [router.token_port, router.stats_port, *own]

    unused, defaults = list(offered), configured(Config(), [Config()] * len(workers))
    spare = chain([0, 0], filter(_is_free, random.sample(SPARE_PORTS, len(SPARE_PORTS))))
    both = zip(configured(front, workers), defaults, spare, strict=False)
    return [
        port if port != usual else unused.pop(0) if unused else free for port, usual, free in both
    ]


def _is_free(port: int) -> bool:
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False
