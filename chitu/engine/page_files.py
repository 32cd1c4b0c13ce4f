"""Opens a rank's folder of the prefix cache on disk, named by all that decides a page's bits."""

import hashlib
import json
import sys
from pathlib import Path

from chitu.checkpoint import open_checkpoint
from chitu.checkpoint.base import identity_of
from chitu.config.layout import Layout
from chitu.config.schema import Config, settings
from chitu.engine.hardware import Hardware
from chitu.kv_transfer.disk import PageFiles
from chitu.models.base import Decoder
from chitu.protocol.cache import CacheLayout
from chitu.utils.paths import expand_home
from chitu.weights.preprocessed import FILE

# Every setting of these groups counts unless it is known to be harmless, so a new one is safe.
_GROUPS = (
    *("infer.", "dtype", "quant", "float_16", "use_float32", "keep_", "skip_", "models.type"),
    *("debug.force_moe_balance", "debug.miniature", "debug.skip_model_load"),
)
_HARMLESS = (
    *("max_", "seed", "device_ids", "num_", "load_", "bind_", "cache_type", "prefix_cache"),
    *("memory_", "static_", "window_", "prefill_", "schedule_", "use_cuda", "cuda_graph", "full_"),
    *("watchdog", "jump_", "compile_", "compress_", "node_", "rendezvous", "p2p_"),
    *("mtp_size", "draft"),
)


def open_page_files(
    config: Config, hardware: Hardware, model: Decoder, layout: CacheLayout, rank: int
) -> PageFiles:
    infer, ops, ranks = config.infer, hardware.ops, Layout.of(config.infer)
    assert infer.prefix_cache_dir
    identity = {
        key: value
        for key, (_, value) in settings(config).items()
        if key.startswith(_GROUPS) and not key.removeprefix("infer.").startswith(_HARMLESS)
    }
    identity |= {
        "weights": _weights(config),
        "architecture": hardware.architecture,
        "kernels": [ops.isa, ops.build, ops.attention, ops.host and ops.host.build],
        "pages": [layout.page_size, layout.lookahead, [group.window for group in layout.groups]],
        "ropes": model.ropes,
        "rewind": infer.rewind,
        "code": _code(),
    }
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest()
    shard = ranks.index("pp", rank) * ranks.tp + ranks.index("tp", rank)
    folder, limit = expand_home(infer.prefix_cache_dir), int(infer.prefix_cache_gib * 2**30)
    return PageFiles(folder, digest[:32], shard, limit, ranks.world // infer.num_nodes)


def _weights(config: Config) -> object:
    models = config.models
    if config.skip_preprocess:
        return identity_of(open_checkpoint(models.location).extra_files(FILE.format("*")))
    if config.debug.skip_model_load or config.debug.miniature:
        return config.infer.fixed_seed
    files = open_checkpoint(models.location, models.load_format).weight_files()
    if config.infer.mtp_path:
        files = [*files, *open_checkpoint(config.infer.mtp_path).weight_files()]
    return [identity_of(files), models.tokenizer_path]  # which decides int4's calibration text


def _code() -> str:
    """Another build of chitu may round differently."""
    digest = hashlib.sha256()
    for folder in map(Path, sys.modules["chitu"].__path__):
        for path in sorted([*folder.rglob("*.py"), *folder.rglob("*.so")]):
            digest.update(path.read_bytes())
    return digest.hexdigest()
