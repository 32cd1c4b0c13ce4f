"""A fake model whose next token is a hash of all that it reads through the page tables.

A wrong, stale or missing page changes its output, so the scheduler can be tested in microseconds.
"""

import random
from functools import partial

from chitu.config.schema import InferConfig, PipelineConfig
from chitu.engine.memory import plan_cache
from chitu.protocol.cache import PagedState
from chitu.protocol.messages import TokenLogprob
from chitu.protocol.step import StepResult
from chitu.scheduler.block_manager import BlockManager, SkewBlockManager
from chitu.scheduler.budget import TokenBudget
from chitu.scheduler.drafting import DraftBudget
from chitu.scheduler.images import NO_TOWER
from chitu.scheduler.policies import WaitingQueue, load_policies
from chitu.scheduler.scheduler import PipelineScheduler, Scheduler

EVEN = PipelineConfig()
VOCABULARY = 5  # so small that requests often come to the same tokens


def solo_run(request, windows):
    """The tokens and prompt scores that a request must get, with no cache and no scheduler."""
    tokens, scores, layers = list(request.prompt), [], [[] for _ in windows]
    for position, hidden in enumerate(tokens):
        for window, entries in zip(windows, layers, strict=True):
            entries.append(hidden)
            hidden = hash((position, *entries[-(window or len(entries)) :]))
        generated = tokens[len(request.prompt) :]
        if position + 1 < len(request.prompt):
            scores.append(TokenLogprob(hidden, []))
        elif len(generated) < request.max_tokens and not request.stop_tokens & set(generated):
            tokens.append(hidden % VOCABULARY)
    return tokens[len(request.prompt) :], scores if request.prompt_logprobs is not None else []


class HashingRunner:
    def __init__(self, layout, max_drafts):
        self.layout = layout
        self.memory = [[[None] * layout.page_size for _ in range(g.pages)] for g in layout.groups]
        self.tables, self.tokens, self.scores, self.computed = {}, {}, {}, {}
        self.requests, self.drafts, self.rng = {}, {}, random.Random(0)
        self.max_drafts = max_drafts

    def run(self, step):
        for new in step.new_requests:
            self.tokens[new.slot] = new.request.prompt + new.generated
            self.requests[new.slot], self.computed[new.slot] = (
                new.request,
                new.cached,
            )
            self.drafts[new.slot] = []
            self.scores[new.slot] = [] if new.needs_prompt_logprobs else None
            self.tables[new.slot] = [{} for _ in self.memory]
        for entry in step.pages:
            self.tables[entry.slot][entry.group].update(enumerate(entry.pages, entry.first))
        sources = [list(self.memory[copy.group][copy.source]) for copy in step.copies]
        for copy, content in zip(step.copies, sources, strict=True):
            self.memory[copy.group][copy.target] = content

        inputs = {}
        for slot, count in zip(step.slots, step.counts, strict=True):
            start = self.computed[slot]
            tokens = (self.tokens[slot] + self.drafts[slot])[start:][:count]
            inputs |= {(slot, position): token for position, token in enumerate(tokens, start)}
        if step.tokens:  # what a pipeline's earlier stages are told
            told = zip(step.slots, step.starts, step.tokens, strict=True)
            assert inputs == {(s, p): t for s, first, run in told for p, t in enumerate(run, first)}
        rows = inputs
        for group in range(len(self.memory)):
            rows = self._layer(group, rows)
        result = StepResult()
        for (slot, position), hidden in rows.items():
            tokens, sampled = self.tokens[slot], result.tokens.get(slot)
            if sampled and (
                position != self.computed[slot]
                or inputs[slot, position] != sampled[-1]
                or sampled[-1] in self.requests[slot].stop_tokens
            ):
                continue  # a rejected draft, or one behind it
            self.computed[slot] = position + 1
            if position + 1 == len(tokens):
                result.tokens.setdefault(slot, []).append(hidden % VOCABULARY)
                tokens.append(hidden % VOCABULARY)
                if self.scores[slot] is not None:
                    result.prompt_logprobs[slot], self.scores[slot] = self.scores[slot], None
            elif self.scores[slot] is not None:
                self.scores[slot].append(TokenLogprob(hidden, []))
        for slot in result.tokens:
            self._draft(slot, result)
        return result

    def _draft(self, slot, result):
        """Like an MTP layer, it scribbles on the positions ahead."""
        request, start = self.requests[slot], self.computed[slot]
        room = len(request.prompt) + request.max_tokens - len(self.tokens[slot]) - 1
        count = self.rng.randint(0, max(min(room, self.max_drafts), 0))
        self.drafts[slot] = result.drafts[slot] = self.rng.choices(range(VOCABULARY), k=count)
        for group in range(len(self.memory)):
            self._layer(group, {(slot, start + ahead): -1 for ahead in range(count - 1)})

    def _layer(self, group, rows):
        size, window = self.layout.page_size, self.layout.groups[group].window

        def page(slot, position):
            return self.memory[group][self.tables[slot][group][position // size]]

        def read(slot, position):
            seen = range(max(position + 1 - window, 0) if window else 0, position + 1)
            return hash((position, *(page(slot, p)[p % size] for p in seen)))

        for (slot, position), hidden in rows.items():
            page(slot, position)[position % size] = hidden
        return {row: read(*row) for row in rows}


def build(
    windows=(None,),
    policy="fcfs",
    conservativeness=0.3,
    max_wait=30.0,
    micro_batches=EVEN,
    snapshots=False,
    tower=NO_TOWER,
    **settings,
):
    """A scheduler, its cache, and a hashing model with a layer for each window."""
    config = InferConfig(**{"max_seq_len": 10240, "mtp_size": 1} | settings)
    states = [PagedState(f"layer {window}", (1,), window) for window in windows]
    most = TokenBudget(config, config.max_seq_len).max_tokens
    chunk = max(most, 1 + config.max_drafts) + config.max_drafts
    layout = plan_cache(
        states,
        config,
        context=1 << 20,
        max_chunk=chunk,
        snapshots=snapshots,
        itemsize=1,
        memory=1 << 40,
    )
    kind = SkewBlockManager if config.cache_type == "skew" else BlockManager
    cache = kind(layout, prefix_cache=config.prefix_cache)
    pipeline = partial(PipelineScheduler, stages=config.pp_size, config=micro_batches)
    scheduler = (pipeline if config.pp_size > 1 else Scheduler)(
        cache,
        WaitingQueue(load_policies(policy, seed=0), max_wait),
        TokenBudget(config, layout.max_seq_len),
        DraftBudget(config),
        slots=config.total_slots,
        conservativeness=conservativeness,
        tower=tower,
    )
    return scheduler, cache, HashingRunner(layout, config.max_drafts)
