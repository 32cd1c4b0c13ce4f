"""What dp_config makes of a process: a router, a worker or neither."""

import logging
from dataclasses import replace
from typing import Literal

from chitu.config.keys import settings
from chitu.config.schema import Address, Config, ReplicaConfig, ServeConfig
from chitu.errors import ChituError

logger = logging.getLogger(__name__)

Role = Literal["replica", "prefill", "decode"]


def listed_workers(cluster: ReplicaConfig) -> dict[Role, tuple[Address, ...]]:
    """A router's, in the order that a request visits them."""
    router = cluster.router
    if router.pd_disaggregation.enabled:
        return {"prefill": router.prefill_schedulers, "decode": router.decode_schedulers}
    return {"replica": router.dp_addresses[: cluster.dp_size]}


def worker_port(cluster: ReplicaConfig) -> int:
    """Where a worker listens for its router. Logs call it by this number."""
    return cluster.scheduler_base_port + cluster.dp_id


def routing_on_serve_port(config: Config) -> Config:
    """For a serve.port that was asked for: at its default, the value alone can't tell that."""
    cluster = config.dp_config
    if not cluster.router.is_router:
        return config
    router = replace(cluster.router, port=config.serve.port)
    return replace(config, dp_config=replace(cluster, router=router))


def apply_role(config: Config) -> Config:
    cluster = config.dp_config
    if cluster.router.is_router:
        return _as_router(config)
    if cluster.enabled:
        return _as_worker(config)
    defaults = settings(Config())
    changed = [key for key, (_, value) in settings(config).items() if value != defaults[key].value]
    if idle := [key for key in changed if key.startswith("dp_config.")]:
        logger.warning(
            "without dp_config.enabled or dp_config.router.is_router, these have no effect: %s",
            ", ".join(idle),
        )
    return config


def _as_router(config: Config) -> Config:
    cluster, router, usual = config.dp_config, config.dp_config.router, ServeConfig()
    listed = listed_workers(cluster).values()
    workers = [worker for of_a_role in listed for worker in of_a_role]
    if router.pd_disaggregation.enabled:
        if not all(listed):
            raise ChituError(
                "dp_config.router.pd_disaggregation.enabled needs workers in both "
                "dp_config.router.prefill_schedulers and dp_config.router.decode_schedulers"
            )
    else:
        if len(workers) < cluster.dp_size:
            raise ChituError(
                f"dp_config.dp_size is {cluster.dp_size}, and dp_config.router.dp_addresses has "
                f"{len(workers)}: list each worker, as in [{{host:127.0.0.1,port:29610}}]"
            )
        if router.decode_algorithm:
            logger.warning("dp_config.router.decode_algorithm has no effect without disaggregation")
    if len({(worker.host, worker.port) for worker in workers}) < len(workers):
        raise ChituError("dp_config.router lists a worker's address twice")
    if config.serve.host not in (usual.host, router.host):
        logger.warning("a router listens on dp_config.router.host, not on serve.host")
    port = router.port if config.serve.port == usual.port else config.serve.port
    return replace(config, serve=replace(config.serve, host=router.host, port=port))


def _as_worker(config: Config) -> Config:
    cluster, infer = config.dp_config, config.infer
    if worker_port(cluster) > 65535:
        raise ChituError("dp_config.scheduler_base_port + dp_config.dp_id is beyond 65535")
    for key in ("tp_size", "pp_size"):
        own, other = getattr(cluster, key), getattr(infer, key)
        if own != getattr(ReplicaConfig(), key):
            if other not in (1, own):
                raise ChituError(f"dp_config.{key}={own} and infer.{key}={other} disagree; set one")
            infer = replace(infer, **{key: own})
    return replace(config, infer=infer)
