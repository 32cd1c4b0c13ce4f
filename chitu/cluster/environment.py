"""From a worker's environment to its config."""

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from chitu.compat.flags import DEPLOYED_PORT, FLAGS
from chitu.compat.values import ON, positive
from chitu.config.cli import print_if_asked
from chitu.config.schema import Config
from chitu.config.translation import Translation
from chitu.errors import ChituError


@dataclass(frozen=True)
class Deployment:
    config: Config
    replicas: int
    ports: list[int]  # for the links to them
    concurrency: int  # of serverless jobs
    notes: list[str]


def read_environment(environment: Mapping[str, str], given: Namespace) -> Deployment:
    """`given` is the command line, which wins."""
    from chitu.config.compose import compose_config  # after --help, which need not wait for Hydra

    result = Translation()
    result.values["serve.port"] = DEPLOYED_PORT
    for name, flag in FLAGS.items():
        if flag.variable and (text := environment.get(name.upper(), "").strip()):
            result.apply(name.upper(), str(text.lower() in ON) if flag.takes == "nothing" else text)
    result.update(given.translation)
    if "serve.api_keys" in result.values:  # with none, it stays on loopback unless HOST is set
        result.values.setdefault("serve.host", "0.0.0.0")
    if "models" not in result.values:
        raise ChituError("MODEL_NAME is not set: it takes a Hub id, a folder or a preset")

    replicas, ports = result.take("@replicas", positive) or 1, result.take("@ports", _ports) or []
    if replicas > 1:
        result.values["dp_config.enabled"] = True
        if balance := result.take("@balance", str):
            result.values["dp_config.router.load_balancer_algorithm"] = balance
    elif ports:
        result.notes["ADDITIONAL_PORTS go unused, as a lone engine opens none"] = None
    concurrency = result.take("@concurrency", positive) or 300
    build = partial(compose_config, given.overrides, given.config_dir, given.config_name)
    print_if_asked(given, config := result.compose(build))
    return Deployment(config, replicas, ports, concurrency, list(result.notes))


def _ports(words: list[str]) -> list[int]:
    if max(ports := list(map(positive, words)), default=0) > 65535:
        raise ValueError("a port is at most 65535")
    return ports
