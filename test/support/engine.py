"""An engine inside the test's own process, and transformers as its oracle."""

import random
import tempfile
import threading
from contextlib import suppress
from itertools import count
from unittest.mock import patch

import torch
from msgspec import ValidationError
from msgspec.structs import replace

from chitu.compat.translation import config_for
from chitu.config.layout import Layout, RankInfo
from chitu.engine.core import run_follower
from chitu.engine.startup import start_engine, start_follower
from chitu.protocol.messages import Output, Request, Sampling, Vocabulary

GREEDY = Sampling(temperature=0)
WHOLE = Vocabulary(1 << 30)
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def request(prompt, max_tokens=0, sampling=GREEDY, **fields):
    return Request(id=0, prompt=list(prompt), max_tokens=max_tokens, sampling=sampling, **fields)


def miniatures_of(layers):
    """Within it, this process's miniatures have so many layers, and not eight."""
    return patch("chitu.models.architecture.MINIATURE_LAYERS", layers)


class LocalEngine:
    """Further ranks are threads, which spares each an import of torch. Close it to end them."""

    def __init__(self, model, vocabulary=WHOLE, **overrides):
        # A bound thread would pass its one CPU on to every server that a later test starts.
        defaults = {"bind_thread_to_cpu": "none"}
        if not overrides.keys() & {"drafter", "draft_model"}:  # it is what drafts are compared with
            defaults["mtp_size"] = 1
        config = config_for(str(model), **defaults | overrides)
        world, self._folder = Layout.of(config.infer).world, tempfile.TemporaryDirectory()
        first, *others = (RankInfo(rank, world, folder=self._folder.name) for rank in range(world))
        self._threads = [
            threading.Thread(target=_follow, args=(config, rank_info), daemon=True)
            for rank_info in others
        ]

        def on_fit():
            for thread in self._threads:
                thread.start()

        self.engine, self.ready = start_engine(config, on_fit, lambda: vocabulary, first)
        self._ids, self.steps = count(), 0

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        for rank, thread in enumerate(self._threads, 1):
            self.engine.executor.control.channel.send(None, rank)
            thread.join(0 if failure else None)
        self._folder.cleanup()

    @property
    def load(self):
        return self.engine.scheduler.load()

    def run(self, *requests):
        """Submits them together, and gives each one's outputs joined."""
        joined = {}
        for each in requests:
            each = replace(each, id=next(self._ids))
            joined[each.id] = nothing_yet()
            self.engine.scheduler.add(each, float(each.id))
        while not self.engine.scheduler.idle:
            self.steps += 1
            for output in self.engine.step():
                join(joined[output.id], output)
        return list(joined.values())


def _follow(config, rank_info):
    executor = start_follower(config, rank_info)
    with suppress(ValidationError):  # the None that ends it is no step
        run_follower(executor)


def nothing_yet():
    return Output(id=0, tokens=[], logprobs=[], prompt_logprobs=[])


def join(whole, part):
    assert whole.finish is None
    whole.tokens += part.tokens
    whole.logprobs += part.logprobs
    whole.prompt_logprobs += part.prompt_logprobs
    whole.cached_tokens += part.cached_tokens
    whole.finish, whole.error = part.finish, part.error


def oracle_logprobs(model, tokens):
    """[positions, vocabulary]: row i is transformers' distribution after token i."""
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].float().log_softmax(-1)


def worst_error(folder, model, **overrides):
    """Against transformers, over a prompt in uneven chunks and then tokens decoded singly."""
    size, prompt = model.config.vocab_size, random.Random(0).choices(range(256), k=150)
    with LocalEngine(
        folder, **{"dtype": "float32", "prefill_chunk_size": 37} | overrides
    ) as engine:
        [output] = engine.run(request(prompt, 20, logprobs=size, prompt_logprobs=size))
    ours = as_table(output.prompt_logprobs + output.logprobs, size)
    return (ours - oracle_logprobs(model, prompt + output.tokens[:-1])).abs().max()


def as_table(logprobs, vocabulary):
    """The same from entries that list every token as an alternative."""
    table = torch.full((len(logprobs), vocabulary), torch.nan)
    for row, entry in zip(table, logprobs, strict=True):
        tokens, values = zip(*entry.top, strict=True)
        row[list(tokens)] = torch.tensor(values)
    return table
