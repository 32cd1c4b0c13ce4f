"""Starts a router, with any workers that are to run beside it."""

import asyncio
import os
import random
import socket
import threading
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

from chitu.config.layout import Layout
from chitu.config.rules import apply_role, worker_port
from chitu.config.schema import Address, Config, DecodeWorker, PrefillWorker
from chitu.errors import ChituError
from chitu.frontend.adapters import ModelSpec
from chitu.server.preflight import check_keys, listen, tls_context
from chitu.utils.processes import ChildProcess, Supervisor, setup_logging
from chitu.utils.sockets import KEY_VARIABLE, new_key

if TYPE_CHECKING:
    from fastapi import FastAPI

    from chitu.cluster.router import Router


# Below the ephemeral range, so that no outgoing connection takes the port of a restarting worker.
SPARE_PORTS = range(22000, 29000)
_NO_LIMIT = 1 << 30  # a prefill worker's own settings bound its batches


@dataclass(frozen=True)
class WorkerArgs:
    """The launch arguments of a worker's process. The counts are those of RankLauncher."""

    config: Config
    ranks_before: int
    other_ranks: int


def run_router(config: Config, workers: Sequence[Config] = ()) -> None:
    setup_logging("router", config.serve.log_level)
    check_keys(config.serve)
    tls_context(config.serve)
    with (
        listen(config.serve.host, config.serve.port) as listener,
        closing(_supervisor(workers)) as supervisor,
    ):
        from chitu.server.run import run

        run([ModelSpec(config)], listener, lambda app: [_open_router(config, app, supervisor)])


def _open_router(config: Config, app: "FastAPI", supervisor: Supervisor) -> "Router":
    from chitu.cluster.router import Router

    router, loop = Router(config), asyncio.get_running_loop()

    @app.get("/workers")
    async def workers() -> list[dict[str, str | int | bool | None]]:
        """`running` counts the requests that the router has there. `pid` is the last one known."""
        return [worker.status() for worker in router.pool.workers]

    def should_restart(error: str) -> bool:
        """A worker that dies before the cluster has ever served would only do so again."""
        if not app.state.models:
            loop.call_soon_threadsafe(router.close, f"{error} Its own message is above.")
        return bool(app.state.models)

    supervisor.start(should_restart)
    return router


def run_workers(workers: Sequence[Config]) -> None:
    """Runs the workers of a node that has no router, until a signal comes."""
    setup_logging("node", workers[0].serve.log_level)
    with closing(_supervisor(workers)) as supervisor:
        supervisor.start()
        threading.Event().wait()


def _supervisor(workers: Sequence[Config]) -> Supervisor:
    sizes = [Layout.of(each.infer).world // each.infer.num_nodes for each in workers]
    return Supervisor(
        [
            partial(_start_worker, WorkerArgs(config, sum(sizes[:i]), sum(sizes) - sizes[i]))
            for i, config in enumerate(workers)
        ]
    )


def _start_worker(args: WorkerArgs) -> ChildProcess:
    """In a new session: Ctrl-C is for the router, which needs its workers while it drains."""
    name = f"The worker on port {worker_port(args.config.dp_config)}"
    return ChildProcess(name, "chitu.cluster.worker", launch_args=args, new_session=True)


def run_locally(
    front: Config,
    decode: Sequence[Config],
    prefill: Sequence[Config] = (),
    ports: Sequence[int] = (),
) -> None:
    """A whole cluster on loopback, with a fresh key. It uses `ports` first, then free ones."""
    configs = [*prefill, *decode]
    check_colocated(configs)
    os.environ[KEY_VARIABLE] = new_key()
    token_port, stats_port, *own = _choose_ports(front, configs, ports)
    addresses = [Address(host="127.0.0.1", port=port) for port in own]
    workers = [
        as_worker(*each, disaggregated=bool(prefill))
        for each in zip(configs, addresses, strict=True)
    ]
    router = replace(front.dp_config.router, token_port=token_port, stats_port=stats_port)
    front = replace(front, dp_config=replace(front.dp_config, router=router))
    run_router(as_router(front, addresses[len(prefill) :], addresses[: len(prefill)]), workers)


def check_colocated(workers: Sequence[Config]) -> None:
    if any(each.infer.num_nodes > 1 or each.infer.device_ids for each in workers):
        raise ChituError(
            "these workers share one machine and take its devices in turn, so leave out "
            "infer.num_nodes and infer.device_ids; CUDA_VISIBLE_DEVICES chooses GPUs"
        )


def as_worker(config: Config, address: Address, *, disaggregated: bool) -> Config:
    own = {"scheduler_base_host": address.host, "scheduler_base_port": address.port, "dp_id": 0}
    return _with_role(config, {"enabled": True, **own}, {"is_router": False}, disaggregated)


def as_router(config: Config, decode: list[Address], prefill: list[Address]) -> Config:
    """The router listens on serve.host and serve.port, as a standalone server does."""
    router = {"is_router": True, "host": config.serve.host, "port": config.serve.port}
    workers: dict[str, object] = {"dp_addresses": tuple(decode)}
    if prefill:
        limits: dict[str, Any] = {"max_batch_size": _NO_LIMIT, "max_total_tokens": _NO_LIMIT}
        workers = {
            "prefill_schedulers": tuple(PrefillWorker(**vars(each), **limits) for each in prefill),
            "decode_schedulers": tuple(DecodeWorker(**vars(each)) for each in decode),
        }
    return _with_role(config, {"dp_size": len(decode)}, router | workers, bool(prefill))


def _with_role(
    config: Config, own: dict[str, Any], router: dict[str, Any], disaggregated: bool
) -> Config:
    given = config.dp_config.router
    disaggregation = replace(given.pd_disaggregation, enabled=disaggregated)
    changed = replace(
        config.dp_config, **own, router=replace(given, **router, pd_disaggregation=disaggregation)
    )
    return apply_role(replace(config, dp_config=changed))


def _choose_ports(front: Config, workers: Sequence[Config], offered: Sequence[int]) -> list[int]:
    """The token port, the stats port and each worker's. A port that was configured is kept."""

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
