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

log = logging.getLogger(__name__)

_JOIN_EVERY = 64  # events; kept apart, each token would take 600 bytes


class Observer(Protocol):
    """Collects timings. It is called on the event loop for every token, so it must be quick."""

    def queued(self, seconds: float, /) -> None: ...

    def first_token(self, seconds_since_submit: float, /) -> None: ...

    def next_tokens(self, seconds_since_last: float, count: int, /) -> None: ...

    def finished(self, seconds_since_submit: float, reason: str, /) -> None:
        """`reason` is `stop`, `length`, `tool_calls`, `abort` or `error`."""


class Usage(Struct, kw_only=True):
    """A prompt counts once, however many choices it has."""

    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0  # of the completion tokens


class _ChoiceTimer:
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


class Generation:
    """Runs inside its `with` block: entering submits, and leaving aborts whatever is unfinished.

    Text is made in the task that reads the events, so a fault there fails only this call.
    """

    def __init__(
        self,
        id_: str,
        model: str,
        prompts: list[AdmittedPrompt],
        engine: Backend,
        tokenizer: Tokenizer,
        observers: Sequence[Observer],
        serve: ServeConfig,
    ) -> None:
        self.id = id_
        self.model = model
        self.jobs = prompts
        self.tokenizer = tokenizer
        self.usage = Usage(prompt_tokens=sum(len(prompt.tokens) for prompt in prompts))
        self._engine = engine
        self._observers = observers
        self._serve = serve
        self._choices = [(prompt, request) for prompt in prompts for request in prompt.requests]
        self._timers: list[_ChoiceTimer] = []
        self._unfinished: dict[int, tuple[Pipeline, _ChoiceTimer]] = {}
        self._buffered: dict[int, Output] = {}
        self._outputs: list[tuple[Output, float]] = []
        self._changed = asyncio.Event()

    def __enter__(self) -> None:
        receiver = self._receive if self._serve.stream_interval == 1 else self._buffer
        self._engine.submit([request for _, request in self._choices], receiver)
        for index, (prompt, request) in enumerate(self._choices):
            self._timers.append(timer := _ChoiceTimer(self._observers))
            self._unfinished[request.id] = self._pipeline(index, prompt), timer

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
                elif len(run) == _JOIN_EVERY:
                    joined[event.index].append(join(run))
                    run.clear()
        return [join(old + new) for old, new in zip(joined, recent, strict=True) if old or new]

    def _pipeline(self, index: int, prompt: AdmittedPrompt) -> Pipeline:
        params, markup = prompt.params, prompt.layout.markup
        skipped = self.tokenizer.special_outside(markup) if params.skip_special_tokens else None
        return Pipeline(
            index,
            Detokenizer(self.tokenizer, prompt.tokens, skipped or frozenset()),
            StopStrings(params.stop_strings, kept=params.include_stop_str_in_output),
            params.min_tokens,
            Parser(prompt.layout) if markup else None,
        )

    def _receive(self, output: Output) -> None:
        self._outputs.append((output, time.monotonic()))
        self._changed.set()

    def _buffer(self, output: Output) -> None:
        """Passes a choice's first output on at once, and then serve.stream_interval at a time."""
        if held := self._buffered.get(output.id):
            output.tokens = [*held.tokens, *output.tokens]
            output.logprobs = [*held.logprobs, *output.logprobs]
            if len(output.tokens) < self._serve.stream_interval and not output.finish:
                self._buffered[output.id] = output
                return
        self._buffered[output.id] = Output(id=output.id)
        self._receive(output)

    def _event(self, output: Output, arrived: float) -> Event:
        if output.finish == "error":
            self._end(list(self._unfinished), "error")
            raise (RequestError if output.refused else EngineError)(output.error)
        pipeline, timer = self._unfinished[output.id]
        event = pipeline.feed(output)
        if event.first and output.queued is not None:
            timer.waited(output.queued)
        if count := len(event.token_ids):
            self.usage.completion_tokens += count
            timer.tokens(count, arrived)
        if event.first and self.job_of(event).requests[0].id == output.id:
            self.usage.cached_tokens += event.cached_tokens
        if event.finish_reason:
            self.usage.reasoning_tokens += pipeline.reasoning_tokens
            self._end([output.id], event.finish_reason)
        return event

    def _end(self, ids: list[int], reason: str) -> None:
        self._engine.abort(ids)  # the engine knows nothing of stop strings
        for id_ in ids:
            _, timer = self._unfinished.pop(id_)
            timer.stop(reason)

    def _log(self) -> None:
        timers, usage = self._timers, self.usage
        firsts = [timer.first_token for timer in timers if timer.first_token is not None]
        log.info(
            "Request %r: choices=%d prompt_tokens=%d cached_tokens=%d completion_tokens=%d "
            "queued=%.3fs first_token=%s total=%.3fs finish=%s",
            self.id,
            len(timers),
            usage.prompt_tokens,
            usage.cached_tokens,
            usage.completion_tokens,
            max(timer.queued for timer in timers),
            f"{min(firsts):.3f}s" if firsts else "none",
            max(timer.total for timer in timers),
            ",".join(sorted({timer.reason for timer in timers})),
        )
