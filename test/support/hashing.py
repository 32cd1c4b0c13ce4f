"""A fake model whose next token is a hash of all that it reads through the page tables.

A wrong, stale or missing page changes its output, so the scheduler can be tested in microseconds.
"""

import random
from functools import partial

from chitu.cache.paged import PagedCache
from chitu.cache.sizing import plan_cache
from chitu.cache.skew import SkewCache
from chitu.config.schema import InferConfig, PipelineConfig
from chitu.protocol.messages import Logprob
from chitu.protocol.state import PagedState
from chitu.protocol.step import StepResult
from chitu.scheduler.budget import Budget
from chitu.scheduler.pipeline import PipelineScheduler
from chitu.scheduler.policies import load_policies
from chitu.scheduler.queue import Queue
from chitu.scheduler.scheduler import Scheduler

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
            scores.append(Logprob(hidden, []))
        elif len(generated) < request.max_tokens and not request.stop_tokens & set(generated):
            tokens.append(hidden % VOCABULARY)
    return tokens[len(request.prompt) :], scores if request.prompt_logprobs is not None else []


class HashingRunner:
    def __init__(self, layout, most_drafts):
        self.layout = layout
        self.memory = [[[None] * layout.page_size for _ in range(g.pages)] for g in layout.groups]
        self.tables, self.tokens, self.scores, self.computed = {}, {}, {}, {}
        self.requests, self.drafts, self.rng = {}, {}, random.Random(0)
        self.most_drafts = most_drafts

    def run(self, step):
        for seating in step.seatings:
            self.tokens[seating.seat] = seating.request.prompt + seating.generated
            self.requests[seating.seat], self.computed[seating.seat] = (
                seating.request,
                seating.cached,
            )
            self.drafts[seating.seat] = []
            self.scores[seating.seat] = [] if seating.score_prompt else None
            self.tables[seating.seat] = [{} for _ in self.memory]
        for entry in step.pages:
            self.tables[entry.seat][entry.group].update(enumerate(entry.pages, entry.first))
        sources = [list(self.memory[copy.group][copy.source]) for copy in step.copies]
        for copy, content in zip(step.copies, sources, strict=True):
            self.memory[copy.group][copy.target] = content

        inputs = {}
        for seat, count in zip(step.seats, step.counts, strict=True):
            start = self.computed[seat]
            tokens = (self.tokens[seat] + self.drafts[seat])[start:][:count]
            inputs |= {(seat, position): token for position, token in enumerate(tokens, start)}
        if step.tokens:  # what a pipeline's earlier stages are told
            told = zip(step.seats, step.starts, step.tokens, strict=True)
            assert inputs == {(s, p): t for s, first, run in told for p, t in enumerate(run, first)}
        rows = inputs
        for group in range(len(self.memory)):
            rows = self._layer(group, rows)
        result = StepResult()
        for (seat, position), hidden in rows.items():
            tokens, sampled = self.tokens[seat], result.tokens.get(seat)
            if sampled and (
                position != self.computed[seat]
                or inputs[seat, position] != sampled[-1]
                or sampled[-1] in self.requests[seat].stop_tokens
            ):
                continue  # a rejected draft, or one behind it
            self.computed[seat] = position + 1
            if position + 1 == len(tokens):
                result.tokens.setdefault(seat, []).append(hidden % VOCABULARY)
                tokens.append(hidden % VOCABULARY)
                if self.scores[seat] is not None:
                    result.prompt_logprobs[seat], self.scores[seat] = self.scores[seat], None
            elif self.scores[seat] is not None:
                self.scores[seat].append(Logprob(hidden, []))
        for seat in result.tokens:
            self._draft(seat, result)
        return result

    def _draft(self, seat, result):
        """Like an MTP layer, it scribbles on the positions ahead."""
        request, start = self.requests[seat], self.computed[seat]
        room = len(request.prompt) + request.max_tokens - len(self.tokens[seat]) - 1
        count = self.rng.randint(0, max(min(room, self.most_drafts), 0))
        self.drafts[seat] = result.drafts[seat] = self.rng.choices(range(VOCABULARY), k=count)
        for group in range(len(self.memory)):
            self._layer(group, {(seat, start + ahead): -1 for ahead in range(count - 1)})

    def _layer(self, group, rows):
        size, window = self.layout.page_size, self.layout.groups[group].window

        def page(seat, position):
            return self.memory[group][self.tables[seat][group][position // size]]

        def read(seat, position):
            seen = range(max(position + 1 - window, 0) if window else 0, position + 1)
            return hash((position, *(page(seat, p)[p % size] for p in seen)))

        for (seat, position), hidden in rows.items():
            page(seat, position)[position % size] = hidden
        return {row: read(*row) for row in rows}


def build(
    windows=(None,),
    policy="fcfs",
    conservativeness=0.3,
    max_wait=30.0,
    micro_batches=EVEN,
    **settings,
):
    """A scheduler, its cache, and a hashing model with a layer for each window."""
    config = InferConfig(**{"max_seq_len": 10240} | settings)
    states = [PagedState(f"layer {window}", (1,), window) for window in windows]
    chunk = max(Budget(config, config.max_seq_len).most, config.mtp_size) + config.mtp_size - 1
    layout = plan_cache(
        states, config, context=1 << 20, max_chunk=chunk, itemsize=1, memory=1 << 40
    )
    kind = SkewCache if config.cache_type == "skew" else PagedCache
    cache = kind(layout, reuse=config.prefix_cache)
    pipeline = partial(PipelineScheduler, stages=config.pp_size, config=micro_batches)
    scheduler = (pipeline if config.pp_size > 1 else Scheduler)(
        cache,
        Queue(load_policies(policy, seed=0), max_wait),
        Budget(config, layout.max_seq_len),
        seats=config.max_reqs,
        conservativeness=conservativeness,
    )
    return scheduler, cache, HashingRunner(layout, config.mtp_size - 1)
