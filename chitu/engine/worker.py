"""What a rank needs as part of a router's worker."""

import socket
import zlib

from chitu.config.architecture import architecture_at_hand, describe
from chitu.config.schema import Config
from chitu.distributed.carriers import Carrier, InBand, Mooncake
from chitu.distributed.courier import Courier
from chitu.engine.crew import Crew
from chitu.layers.mla import Expanded
from chitu.models.decoder import Decoder
from chitu.sockets import WILDCARDS, Sockets


def worker_facts(config: Config, model: Decoder, crew: Crew) -> dict[str, str]:
    """What must be alike, for one worker to go on where another left off. All ranks call it."""
    infer, norm = config.infer, model.stack.final_norm
    # Fine-tunes share a config.json, but hardly a norm.
    own = zlib.crc32(norm.weight.value.cpu().numpy().tobytes()) if norm else None
    windows = any(crew.share(any(state.window for state in model.states), bool))
    facts = describe(architecture_at_hand(config)) | {
        "a checksum of the weights": crew.share(own, int | None)[-1],
        "dtype": config.precision,
        "quant": config.quant,
        "keep_dtype_in_checkpoint": config.keep_dtype_in_checkpoint,
        "use_float32_rotary": config.use_float32_rotary,
        "infer.kv_cache_dtype": infer.kv_cache_dtype,
    }
    if config.dp_config.disaggregates:
        facts |= {
            "the transport": config.dp_config.router.pd_disaggregation.transport,
            "whether MTP drafts": infer.uses_mtp,
            "whether latents are expanded": isinstance(model.mixers[0], Expanded),
            "the most drafts, for running state": model.snapshots and infer.rewind,
            "infer.page_size, for a sliding window": windows and infer.page_tokens(model.snapshots),
        }
    return {key: str(value) for key, value in facts.items()}


def open_courier(config: Config, crew: Crew, facts: dict[str, str]) -> Courier:
    cluster, how = config.dp_config, config.dp_config.router.pd_disaggregation
    host = crew.host if config.infer.num_nodes > 1 else cluster.scheduler_base_host
    carrier: Carrier = InBand()
    if how.transport == "mooncake":
        carrier = Mooncake(socket.gethostname() if host in WILDCARDS else host, how)
    return Courier(Sockets(cluster.key_file), host, carrier, facts, cluster.timeout)
