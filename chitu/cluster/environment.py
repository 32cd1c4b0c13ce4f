"""From a worker's environment to its config."""

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass, replace

from chitu.cluster.flags import FLAGS
from chitu.cluster.translation import ON, Translation, positive
from chitu.config.architecture import architecture_at_hand
from chitu.config.cli import compose_arguments
from chitu.config.presets import preset_names
from chitu.config.schema import Config
from chitu.errors import ChituError

# The quant_methods that each name suits.
METHODS = {"marlin": ("awq", "gptq"), "awq_marlin": ("awq",), "gptq_marlin": ("gptq",)}


@dataclass(frozen=True)
class Deployment:
    config: Config
    replicas: int
    ports: list[int]  # for the links to them
    concurrency: int  # of serverless jobs
    notes: list[str]


def read_environment(environment: Mapping[str, str], given: Namespace) -> Deployment:
    """`given` is the command line, which wins."""
    result = Translation()
    for name, flag in FLAGS.items():
        if flag.variable and (text := environment.get(name.upper(), "").strip()):
            result.apply(name.upper(), str(text.lower() in ON) if flag.takes == "nothing" else text)
    if "@api_key" in result.values:  # with no key, it stays on loopback unless HOST says otherwise
        result.values.setdefault("serve.host", "0.0.0.0")
    if not (model := result.take("@model", str)):
        raise ChituError("MODEL_NAME is not set: it takes a Hub id, a folder or a preset")
    known = model in preset_names()
    result.values |= {"models": model} if known else {"models": "auto", "models.ckpt_dir": model}

    replicas, ports = result.take("@replicas", positive) or 1, result.take("@ports", _ports) or []
    if replicas > 1:
        result.values["dp_config.enabled"] = True
        if balance := result.take("@balance", str):
            result.values["dp_config.router.load_balancer_algorithm"] = balance
    elif ports:
        result.notes["ADDITIONAL_PORTS go unused, as a lone engine opens none"] = None
    concurrency = result.take("@concurrency", positive) or 300
    quantization = result.take("@quantization", str)
    config = result.compose(lambda values: compose_arguments(given, given.overrides, values))
    if quantization:
        config = _quantised(config, quantization)
    return Deployment(config, replicas, ports, concurrency, list(result.notes))


def _ports(words: list[str]) -> list[int]:
    if max(ports := list(map(positive, words)), default=0) > 65535:
        raise ValueError("a port is at most 65535")
    return ports


def _quantised(config: Config, name: str) -> Config:
    method = (architecture_at_hand(config).get("quantization_config") or {}).get("quant_method")
    if not method:
        return replace(config, quant=config.quant or ("fp8" if name == "fp8" else "int4"))
    if method not in METHODS.get(name, (name,)):
        raise ChituError(f"QUANTIZATION is {name}, and the checkpoint is {method}: leave it empty")
    return config
