"""Finds what a rank runs on, checks that the model fits there, and picks its ops."""

import logging
import os
import tempfile
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, Literal

import torch

from chitu.config.architecture import architecture_at_hand
from chitu.config.place import Place
from chitu.config.schema import Config, InferConfig
from chitu.engine.memory import check_fit, imagine_stages, rank_budget
from chitu.engine.placement import device_number, place_cpu_rank, place_gpu_rank
from chitu.errors import ChituError
from chitu.machine import Budget
from chitu.ops.gpu.card import Card, CudaCard, Interpreter
from chitu.ops.interface import Ops
from chitu.ops.select import select_cpu_ops

log = logging.getLogger(__name__)

FOR_GPUS = (
    "cuda_graph_bs",
    "flashinfer_attention",
    "flashinfer_sampling",
    "torch_compile",
    "compile_cache",
)
FOR_CPUS = ("num_threads", "bind_thread_to_cpu", "compress_weights")
CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE")


@dataclass(frozen=True)
class Hardware:
    config: Config  # whose infer.device is not auto
    architecture: dict[str, Any]  # that was found to fit
    ops: Ops
    memory: Budget  # before anything is loaded


def open_hardware(config: Config, place: Place) -> Hardware:
    config = replace(config, infer=replace(config.infer, device=_kind(config.infer)))
    card, architecture = _open_card(config.infer, place), architecture_at_hand(config)
    on_gpu = card and config.infer.device == "cuda"
    memory = card.memory() if card and on_gpu else rank_budget(place.sharers)
    if not place.local_rank:  # the node's others start only if it fits
        check_fit(config, architecture, memory, place.neighbours)
    if not card:
        _warn_of_idle(config.infer, FOR_GPUS, "on CPU")
        ops = select_cpu_ops(config.infer.attn_type, place_cpu_rank(config.infer, place))
        return Hardware(config, architecture, ops, memory)

    _warn_of_idle(config.infer, FOR_CPUS, "on a GPU")
    if not config.infer.compile_cache:  # the launcher removes its folder when it ends
        folder = tempfile.mkdtemp(prefix="kernels-", dir=place.folder or None)
        os.environ.update(dict.fromkeys(CACHES, folder))
    if not find_spec("triton"):
        raise ChituError(
            'the GPU kernels need Triton: in the clone, run pip install -e ".[triton]"'
        )
    from chitu.ops.gpu.select import select_gpu_ops  # it imports Triton

    [stage] = imagine_stages(config, architecture, range(place.rank, place.rank + 1))
    model = stage.model
    [heads] = {mixer.heads for mixer in model.mixers if mixer.heads} or [None]
    ops = select_gpu_ops(card, config, heads, bool(model.lookahead), model.snapshots)
    return Hardware(config, architecture, ops, memory)


def _kind(infer: InferConfig) -> Literal["cpu", "cuda"]:
    if infer.device != "cpu" and torch.cuda.is_available():
        return "cuda"
    if infer.device == "cuda":
        built = torch.version.cuda or torch.version.hip
        cause = "it sees no GPU: check the driver" if built else "it was built for CPUs alone"
        raise ChituError(f"infer.device=cuda, but this is torch {torch.__version__}, and {cause}")
    return "cpu"


def _open_card(infer: InferConfig, place: Place) -> Card | None:
    if infer.device == "cuda":
        card = CudaCard(device_number(infer, place))
        place_gpu_rank(infer, place, card.bus_id)
        return card
    if infer.attn_type in ("auto", "ref"):
        return None
    if infer.attn_type != "triton":
        raise ChituError(f"infer.attn_type={infer.attn_type} needs a GPU; on CPU, use auto")
    if os.environ.get("TRITON_INTERPRET") != "1":
        raise ChituError(
            "on CPU, infer.attn_type=triton runs only in Triton's interpreter, which is for tests: "
            "set TRITON_INTERPRET=1, or use auto"
        )
    log.warning("running the GPU kernels in Triton's interpreter, which is very slow")
    return Interpreter()


def _warn_of_idle(infer: InferConfig, keys: tuple[str, ...], where: str) -> None:
    for key in keys:
        if getattr(infer, key) != getattr(InferConfig(), key):
            log.warning("infer.%s has no effect %s", key, where)
