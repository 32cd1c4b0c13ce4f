"""Saves a model as the engine will hold it, to be loaded with skip_preprocess=true."""

import gc
import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError

from chitu.checkpoint import architecture_at_hand, open_checkpoint
from chitu.config.layout import Layout
from chitu.config.schema import Config
from chitu.distributed.group import Ranks
from chitu.engine.memory import check_fit
from chitu.engine.model import open_model
from chitu.errors import ChituError
from chitu.models.builder import BuildContext
from chitu.ops.reference import Ops
from chitu.utils.machine import memory_budget
from chitu.weights import preprocessed
from chitu.weights.loader import load


def preprocess(config: Config, target: Path) -> None:
    """The folder appears whole or not at all."""
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise ChituError(f"{target} exists; give a new or an empty folder")
    # Compression depends on the processor, so it is left to the engine that loads the files.
    config = replace(config, infer=replace(config.infer, compress_weights=False))
    architecture = architecture_at_hand(config)
    ranks = range(Layout.of(config.infer).world)
    check_fit(config, architecture, memory_budget(), ranks)  # one at a time
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
            (folder := Path(scratch) / "model").mkdir()
            if config.debug.miniature:
                (folder / "config.json").write_text(json.dumps(architecture, indent=2))
            else:
                open_checkpoint(config.models.location).save_metadata(folder)
            for rank in ranks:
                _save_rank(config, rank, folder)
                gc.collect()
            for path in filter(Path.is_file, folder.rglob("*")):
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            folder.replace(target)
    except (OSError, SafetensorError) as error:
        raise ChituError(f"cannot write {target}: {error}") from None


def _save_rank(config: Config, rank: int, folder: Path) -> None:
    ops = Ops()
    opened = open_model(BuildContext(ops, config, Ranks(Layout.of(config.infer), rank)))
    load(opened.portable, ops, opened.precision, config.infer.load_threads)
    preprocessed.save(opened.model.parameters, config, folder / preprocessed.FILE.format(rank))
