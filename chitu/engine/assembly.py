"""Builds what runs a rank's steps, and tries it on the largest."""

import gc
import logging
import time
from dataclasses import replace

from msgspec import structs

from chitu.config.schema import InferConfig
from chitu.distributed.courier import Courier
from chitu.engine.loop import Run
from chitu.engine.memory import MemoryPlan
from chitu.errors import ChituError
from chitu.models.decoder import Decoder
from chitu.ops.gpu.card import Card
from chitu.protocol.messages import Request, Sampling, Vocabulary
from chitu.protocol.state import PageGroup
from chitu.protocol.step import Seating, Step
from chitu.runner.drafters import HostDrafter
from chitu.runner.logprobs import SLICE
from chitu.runner.mtp import MtpDrafter
from chitu.runner.relay import Relay
from chitu.runner.runner import Runner
from chitu.runner.storage import Storage
from chitu.runner.transfers import Transferring
from chitu.scheduler.budget import Budget

log = logging.getLogger(__name__)


def assemble(
    infer: InferConfig,
    model: Decoder,
    plan: MemoryPlan,
    vocabulary: Vocabulary,
    courier: Courier | None = None,
) -> Run:
    storage = Storage(model.ops.device, model.states, plan.layout, infer.seats, plan.cache_dtype)
    run = _runner(infer, model, plan, vocabulary, storage)
    return Transferring(run, model, storage, courier) if courier else run


def _runner(
    infer: InferConfig, model: Decoder, plan: MemoryPlan, vocabulary: Vocabulary, storage: Storage
) -> Run:
    rows, drafts = plan.max_rows, infer.mtp_size - 1
    # A request has a row for each of MTP's drafts; it has n-gram drafts only now and then.
    always = infer.mtp_size if infer.uses_mtp else 1
    buckets = _buckets(infer, model, rows, {always, infer.mtp_size})
    if not model.head:
        return Relay(model, storage, max_rows=rows, buckets=buckets)
    mtp = None
    if model.predictor:
        own = _buckets(infer, model, rows, {1, infer.mtp_size})
        mtp = MtpDrafter(model, storage.caches, rows, own, drafts)
    drafter = HostDrafter(infer.jump_forward, ngrams=0 if mtp else drafts)
    return Runner(
        model,
        storage,
        max_rows=rows,
        buckets=buckets,
        vocabulary=vocabulary,
        drafter=drafter,
        mtp=mtp,
    )


def _buckets(infer: InferConfig, model: Decoder, max_rows: int, each: set[int]) -> list[int]:
    """The numbers of rows to record, where a request may have any of `each`."""
    ops = model.ops
    if infer.use_cuda_graph is True and not ops.can_record:
        raise ChituError("infer.use_cuda_graph=true needs the native kernels; set it to auto")
    if not (infer.use_cuda_graph and ops.can_record):
        return []
    if not ops.pads:
        return [max_rows]
    batches = {min(batch, infer.seats) for batch in infer.graph_batches}
    return sorted({batch * rows for batch in batches for rows in each})


def warm_up(run: Run, plan: MemoryPlan, seats: int) -> None:
    """Runs the largest step, so that no request waits for memory to be touched or for a compiler.

    The page tables are still blank, so it writes only to page 0, which nobody has yet.
    """
    began = time.perf_counter()
    length = min(plan.max_rows // seats, plan.layout.max_seq_len)
    costliest = Sampling(top_k=2, top_p=0.5)
    request = Request(id=0, prompt=[0] * length, max_tokens=1, sampling=costliest, logprobs=1)
    step = Step(list(range(seats)), [length] * seats, reading=True)
    step.seatings = [Seating(seat, request, [], 0, False) for seat in step.seats]
    step.starts, step.tokens = [0] * seats, [request.prompt] * seats
    run(step).result()
    log.info("warmed up on %d tokens in %.1f s", seats * length, time.perf_counter() - began)


def spare_memory(
    card: Card, infer: InferConfig, model: Decoder, plan: MemoryPlan, vocabulary: Vocabulary
) -> int:
    """The bytes that a GPU has left with its graphs captured and the largest step at its peak."""
    groups = tuple(PageGroup(group.window, 1, 1) for group in plan.layout.groups)
    no_cache = replace(plan, layout=structs.replace(plan.layout, groups=groups))
    run = assemble(infer, model, no_cache, vocabulary)
    for _ in range(2):  # the first also joins matrices, which is done only once
        card.release()
        warm_up(run, plan, infer.seats)
    spare = card.memory().amount  # torch keeps what it has had, so this is the peak
    del run
    gc.collect()
    card.release()
    # That step had no drafts to check and no prompt to score. Their logits exist thrice.
    unseen = infer.seats * Budget(infer, 1).most_drafts + SLICE if model.head else 0
    return spare - unseen * model.vocab_size * (4 + 4 + model.ops.dtype.itemsize)
