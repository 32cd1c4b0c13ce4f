"""Starts a router, with any workers that are to run beside it."""

import asyncio
import os
import random
import socket
import threading
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI

from chitu.cluster.router import Router
from chitu.cluster.supervisor import Supervisor
from chitu.config.rules import apply_role
from chitu.config.schema import Address, Config, DecodeWorker, PrefillWorker
from chitu.errors import ChituError
from chitu.server.preflight import check_keys, listen, tls_context
from chitu.utils.logs import setup_logging
from chitu.utils.sockets import KEY_VARIABLE, new_key

# MERGED chitu.cluster.ports
# The ports of a cluster that runs on one machine.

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


# MERGED chitu.cluster.launch
# Starts a router, with any workers that are to run beside it.

if TYPE_CHECKING:
    from fastapi import FastAPI

    from chitu.cluster.router import Router

NO_CAP = 1 << 30  # a prefill worker's own settings bound its batches


def run_router(config: Config, workers: Sequence[Config] = ()) -> None:
    setup_logging("router", config.serve.log_level)
    check_keys(config.serve)
    tls_context(config.serve)
    with (
        listen(config.serve.host, config.serve.port) as listener,
        closing(Supervisor(list(workers))) as supervisor,
    ):
        from chitu.server.run import run

        run(config, listener, lambda app: _open_router(config, app, supervisor))


def _open_router(config: Config, app: "FastAPI", supervisor: Supervisor) -> "Router":
    from chitu.cluster.router import Router

    router, loop = Router(config), asyncio.get_running_loop()
    add_routes(app, router)

    def on_death(how: str) -> bool:
        """One that dies before the cluster has ever served would only do so again."""
        if not app.state.client:
            loop.call_soon_threadsafe(router.close, f"{how} Its own message is above.")
        return bool(app.state.client)

    supervisor.on_death = on_death
    supervisor.start()
    return router


def run_workers(workers: Sequence[Config]) -> None:
    """On a node with no router, until a signal comes."""
    setup_logging("node", workers[0].serve.log_level)
    with closing(Supervisor(list(workers))) as supervisor:
        supervisor.start()
        threading.Event().wait()


def run_locally(
    front: Config,
    decoding: Sequence[Config],
    prefill: Sequence[Config] = (),
    ports: Sequence[int] = (),
) -> None:
    """On loopback, with a key that nothing else has. It uses up `ports`, and then free ones."""
    configs = [*prefill, *decoding]
    check_sharing(configs)
    os.environ[KEY_VARIABLE] = new_key()
    token_port, stats_port, *own = choose_ports(front, configs, ports)
    addresses = [Address(host="127.0.0.1", port=port) for port in own]
    workers = [
        as_worker(*each, splits=bool(prefill)) for each in zip(configs, addresses, strict=True)
    ]
    router = replace(front.dp_config.router, token_port=token_port, stats_port=stats_port)
    front = replace(front, dp_config=replace(front.dp_config, router=router))
    run_router(as_router(front, addresses[len(prefill) :], addresses[: len(prefill)]), workers)


def check_sharing(workers: Sequence[Config]) -> None:
    if any(each.infer.num_nodes > 1 or each.infer.device_ids for each in workers):
        raise ChituError(
            "these workers share one machine and take its devices in turn, so leave out "
            "infer.num_nodes and infer.device_ids; CUDA_VISIBLE_DEVICES chooses GPUs"
        )


def as_worker(config: Config, where: Address, *, splits: bool) -> Config:
    place = {"scheduler_base_host": where.host, "scheduler_base_port": where.port, "dp_id": 0}
    return _with_role(config, {"enabled": True, **place}, {"is_router": False}, splits)


def as_router(config: Config, decoding: list[Address], prefill: list[Address]) -> Config:
    """It serves where a server would."""
    router = {"is_router": True, "host": config.serve.host, "port": config.serve.port}
    workers: dict[str, object] = {"dp_addresses": tuple(decoding)}
    if prefill:
        caps: dict[str, Any] = {"max_batch_size": NO_CAP, "max_total_tokens": NO_CAP}
        workers = {
            "prefill_schedulers": tuple(PrefillWorker(**vars(each), **caps) for each in prefill),
            "decode_schedulers": tuple(DecodeWorker(**vars(each)) for each in decoding),
        }
    return _with_role(config, {"dp_size": len(decoding)}, router | workers, bool(prefill))


def _with_role(config: Config, own: dict[str, Any], router: dict[str, Any], splits: bool) -> Config:
    given = config.dp_config.router
    how = replace(given.pd_disaggregation, enabled=splits)
    changed = replace(
        config.dp_config, **own, router=replace(given, **router, pd_disaggregation=how)
    )
    return apply_role(replace(config, dp_config=changed))


# MERGED chitu.cluster.routes
# The route that only a router has.


def add_routes(app: FastAPI, router: Router) -> None:
    @app.get("/workers")
    async def workers() -> list[dict[str, str | int | bool | None]]:
        """`running` counts the requests that the router has there. `pid` is the last one known."""
        return [
            {
                "address": worker.address,
                "role": worker.role,
                "pid": worker.welcome.pid if worker.welcome else None,
                "healthy": worker.healthy and not worker.draining,
                "running": len(worker.legs),
            }
            for worker in router.fleet.workers
        ]
