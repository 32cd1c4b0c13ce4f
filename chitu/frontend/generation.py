"""The choices of one call, from their submission to their last event."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Protocol

from msgspec import Struct

from chitu.config.schema import ServeConfig
from chitu.frontend.admission import AdmittedPrompt
from chitu.frontend.backend import Backend
from chitu.frontend.errors import EngineError, RequestError
from chitu.protocol.messages import Output
from chitu.text.conversation import Event, join
from chitu.text.pipeline import Parser, Pipeline, StopStrings
from chitu.text.tokenizer import Detokenizer, Tokenizer

# MERGED chitu.frontend.observer
# The times of each choice, for whoever keeps metrics.


class Observer(Protocol):
    """Called for each choice, on the event loop and on the path of every token."""

    def queued(self, seconds: float, /) -> None: ...

    def first_token(self, seconds_since_submit: float, /) -> None: ...

    def next_tokens(self, seconds_since_last: float, count: int, /) -> None: ...

    def finished(self, seconds_since_submit: float, reason: str, /) -> None:
        """`reason` is `stop`, `length`, `tool_calls`, `abort` or `error`."""


class Stopwatch:
    """Times one choice from its submission, and tells the observers."""

    def __init__(self, observers: Sequence[Observer]) -> None:
        self._observers = observers
        self._start = self._last = time.monotonic()
        self.queued = 0.0
        self.first_token: float | None = None
        self.total = 0.0
        self.reason = ""

    def waited(self, seconds: float) -> None:
        self.queued = seconds
        for observer in self._observers:
            observer.queued(seconds)

    def tokens(self, count: int, now: float) -> None:
        if self.first_token is None:
            self.first_token = now - self._start
            for observer in self._observers:
                observer.first_token(self.first_token)
        else:
            for observer in self._observers:
                observer.next_tokens(now - self._last, count)
        self._last = now

    def stop(self, reason: str) -> None:
        self.total, self.reason = time.monotonic() - self._start, reason
        for observer in self._observers:
            observer.finished(self.total, reason)


# MERGED chitu.frontend.generation
# The choices of one call, from their submission to their last event.

logger = logging.getLogger(__name__)

_RUN = 64  # events that are joined as they come: apart, each token would take 600 bytes


class Usage(Struct, kw_only=True):
    """A prompt counts once, however many choices it has."""

    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0  # of the completion tokens


class Generation:
    """Runs inside its `with` block: entering submits, and leaving aborts whatever is unfinished.

    Text is made in the task that reads the events, so a fault there fails only this call.
    """

    def __init__(
        self,
        id_: str,
        model: str,
        jobs: list[AdmittedPrompt],
        engine: Backend,
        tokenizer: Tokenizer,
        observers: Sequence[Observer],
        serve: ServeConfig,
    ) -> None:
        self.id = id_
        self.model = model
        self.jobs = jobs
        self.tokenizer = tokenizer
        self.usage = Usage(prompt_tokens=sum(len(job.tokens) for job in jobs))
        self._engine = engine
        self._observers = observers
        self._serve = serve
        self._choices = [(job, request) for job in jobs for request in job.requests]
        self._stopwatches: list[Stopwatch] = []
        self._unfinished: dict[int, tuple[Pipeline, Stopwatch]] = {}
        self._gathering: dict[int, Output] = {}
        self._outputs: list[tuple[Output, float]] = []
        self._changed = asyncio.Event()

    def __enter__(self) -> None:
        receiver = self._receive if self._serve.stream_interval == 1 else self._gather
        self._engine.submit([request for _, request in self._choices], receiver)
        for index, (job, request) in enumerate(self._choices):
            self._stopwatches.append(stopwatch := Stopwatch(self._observers))
            self._unfinished[request.id] = self._pipeline(index, job), stopwatch

    def __exit__(self, *_: object) -> None:
        self.abort()
        if self._serve.log_requests and self._choices:
            self._log()

    def job_of(self, event: Event) -> AdmittedPrompt:
        return self._choices[event.index][0]

    def abort(self) -> None:
        """Frees the engine and ends `steps`. It may be called at any time, and again."""
        self._end(list(self._unfinished), "abort")
        self._changed.set()

    async def steps(self) -> AsyncIterator[list[Event]]:
        """The events of each step. A reader that falls behind gets several steps at once."""
        while self._unfinished:
            await self._changed.wait()
            self._changed.clear()
            outputs, self._outputs = self._outputs, []
            if events := [self._event(*each) for each in outputs if each[0].id in self._unfinished]:
                yield events

    async def whole(self, on_finish: Callable[[Event], object] = lambda _: None) -> list[Event]:
        """One event for each choice, in order. After an abort some may be short or missing."""
        joined: list[list[Event]] = [[] for _ in self._choices]
        recent: list[list[Event]] = [[] for _ in self._choices]
        async for events in self.steps():
            for event in events:
                (run := recent[event.index]).append(event)
                if event.finish_reason:
                    on_finish(event)
                elif len(run) == _RUN:
                    joined[event.index].append(join(run))
                    run.clear()
        return [join(old + new) for old, new in zip(joined, recent, strict=True) if old or new]

    def _pipeline(self, index: int, job: AdmittedPrompt) -> Pipeline:
        params, markup = job.params, job.layout.markup
        skipped = self.tokenizer.special_outside(markup) if params.skip_special_tokens else None
        return Pipeline(
            index,
            Detokenizer(self.tokenizer, job.tokens, skipped or frozenset()),
            StopStrings(params.stop_strings, kept=params.include_stop_str_in_output),
            params.min_tokens,
            Parser(job.layout) if markup else None,
        )

    def _receive(self, output: Output) -> None:
        self._outputs.append((output, time.monotonic()))
        self._changed.set()

    def _gather(self, output: Output) -> None:
        """Passes a choice's first output on at once, and then serve.stream_interval at a time."""
        if held := self._gathering.get(output.id):
            output.tokens = [*held.tokens, *output.tokens]
            output.logprobs = [*held.logprobs, *output.logprobs]
            if len(output.tokens) < self._serve.stream_interval and not output.finish:
                self._gathering[output.id] = output
                return
        self._gathering[output.id] = Output(id=output.id)
        self._receive(output)

    def _event(self, output: Output, arrived: float) -> Event:
        if output.finish == "error":
            self._end(list(self._unfinished), "error")
            raise (RequestError if output.refused else EngineError)(output.error)
        pipeline, stopwatch = self._unfinished[output.id]
        event = pipeline.feed(output)
        if event.first and output.queued is not None:
            stopwatch.waited(output.queued)
        if count := len(event.token_ids):
            self.usage.completion_tokens += count
            stopwatch.tokens(count, arrived)
        if event.first and self.job_of(event).requests[0].id == output.id:
            self.usage.cached_tokens += event.cached_tokens
        if event.finish_reason:
            self.usage.reasoning_tokens += pipeline.reasoning_tokens
            self._end([output.id], event.finish_reason)
        return event

    def _end(self, ids: list[int], reason: str) -> None:
        self._engine.abort(ids)  # the engine knows nothing of stop strings
        for id_ in ids:
            _, stopwatch = self._unfinished.pop(id_)
            stopwatch.stop(reason)

    def _log(self) -> None:
        watches, usage = self._stopwatches, self.usage
        firsts = [watch.first_token for watch in watches if watch.first_token is not None]
        logger.info(
            "Request %r: choices=%d prompt_tokens=%d cached_tokens=%d completion_tokens=%d "
            "queued=%.3fs first_token=%s total=%.3fs finish=%s",
            self.id,
            len(watches),
            usage.prompt_tokens,
            usage.cached_tokens,
            usage.completion_tokens,
            max(watch.queued for watch in watches),
            f"{min(firsts):.3f}s" if firsts else "none",
            max(watch.total for watch in watches),
            ",".join(sorted({watch.reason for watch in watches})),
        )
