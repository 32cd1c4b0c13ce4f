"""The interface to a running model, which the server and the LLM class share.

`Client` admits prompts, and a `Generation` streams their outputs.
"""

import asyncio
import logging
import time
import uuid
from bisect import bisect_left
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Protocol, Self, TypeVar

from msgspec import Struct

from chitu.checkpoint.pooling import read_pipeline
from chitu.config.rules import warn_of_workloads
from chitu.config.schema import Config, ServeConfig
from chitu.config.sources import is_there
from chitu.errors import ChituError
from chitu.frontend.admission import (
    Admission,
    AdmittedPrompt,
    Metadata,
    has_images,
    needs_grammar,
)
from chitu.frontend.backend import Backend
from chitu.frontend.errors import EngineError, RequestError, naming_prompt
from chitu.frontend.images import Images
from chitu.frontend.pooling import PoolingAdmission, PoolingInput
from chitu.frontend.prompts import Prompt
from chitu.frontend.request import SamplingParams
from chitu.protocol.messages import ANONYMOUS, Adapter, Output, Ready, Request, Vocabulary
from chitu.text.conversation import Conversation, Event, join
from chitu.text.pipeline import OutputParser, OutputPipeline, StopStrings
from chitu.text.template import QUESTION
from chitu.text.tokenizer import Detokenizer, Tokenizer
from chitu.utils.machine import trim_heap

log = logging.getLogger(__name__)

T = TypeVar("T")

SMALL, MEDIUM = 32 * 1024, 256 * 1024  # the upper bounds of two size classes, in bytes
_WAITING_THREADS = 32  # they mostly wait for a child process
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
    accepted_drafts: int = 0  # likewise


class Client:
    """A model that is ready to serve. It belongs to the event loop that connected it."""

    pooling: PoolingAdmission  # unless it generates

    def __init__(self, config: Config, engine: Backend, ready: Ready, metadata: Metadata) -> None:
        self.model = config.served_name
        self.engine = engine
        self.ready = ready
        self.tokenizer = metadata.tokenizer
        self.defaults = metadata.defaults
        self.observers: list[Observer] = []
        self.thread_pools = TextThreadPools(config.serve.tokenizer_workers)
        self._serve, self._chat = config.serve, metadata.chat
        self._images = Images(config, ready)
        self._admission = Admission(metadata, ready, config.infer.seed, images=self._images)
        if ready.task != "generate":
            pipeline = read_pipeline(config)
            assert pipeline
            self.pooling = PoolingAdmission(
                self.tokenizer, self._admission.prompts, pipeline, ready
            )

    @classmethod
    async def connect(cls, config: Config, engine: Backend) -> Self:
        return cls(config, engine, *await handshake(config, engine))

    @property
    def supports_images(self) -> bool:
        return self._images.enabled

    @cached_property
    def supports_thinking(self) -> bool:
        """Whether a request can switch reasoning on and off. Some models always reason."""
        switches = [{"enable_thinking": on, "thinking": on} for on in (True, False)]
        chats = [Conversation(messages=[QUESTION], template_kwargs=each) for each in switches]
        try:
            return bool(self._chat.reasoning) and len(set(map(self._chat.render, chats))) > 1
        except ChituError:  # it has no template, or one that refuses a switch
            return False

    async def admit(
        self,
        prompts: Sequence[tuple[Prompt, SamplingParams]],
        *,
        request_id: str | None = None,
        priority: int = 1,
        owner: str = ANONYMOUS,
        size: int = 0,
        check: Callable[[AdmittedPrompt], None] = lambda _: None,
        adapters: Sequence[Adapter | None] = (),
        model: str | None = None,
    ) -> "Generation":
        """Admits all the prompts or none. `size` is their bytes, and `check` may refuse one.

        `adapters` is empty or has an entry for each prompt. `model` is the name for the reply.
        """
        admitted: list[AdmittedPrompt] = []

        def admit_all() -> None:
            for index, (prompt, params) in enumerate(prompts):
                with naming_prompt(index, len(prompts)):
                    adapter = adapters[index] if adapters else None
                    admitted.append(self._admission.admit(prompt, params, priority, owner, adapter))
                check(admitted[-1])

        waits = any(needs_grammar(*p) or has_images(p[0]) for p in prompts)
        await self.thread_pools.run(size, admit_all, waits=waits)
        request_id = request_id or uuid.uuid4().hex
        return Generation(
            request_id,
            model or self.model,
            admitted,
            self.engine,
            self.tokenizer,
            self.observers,
            self._serve,
        )

    async def admit_pooling(
        self,
        inputs: Iterable[PoolingInput],
        *,
        request_id: str = "",
        priority: int = 1,
        size: int = 0,
        max_tokens: int | None = None,
    ) -> "PoolingJob":
        """`inputs` is one of the generators of `pooling`, which runs on another thread."""
        requests = await self.thread_pools.run(
            size, lambda: self.pooling.requests(inputs, priority, max_tokens)
        )
        logged_as = request_id if self._serve.log_requests else None
        return PoolingJob(requests, self.engine, self.observers, logged_as)

    async def check_adapter(self, adapter: Adapter) -> None:
        """Runs one token with it. Only the engine knows whether it suits the model."""
        if self.ready.task != "generate":
            raise RequestError("Adapters run only on a model that generates.")
        params = SamplingParams(max_tokens=1, seed=0)
        with (generation := await self.admit([([0], params)], adapters=[adapter])):
            await generation.whole()

    def tokenize(self, prompt: str | Conversation, *, add_special_tokens: bool) -> list[int]:
        """It blocks, as does `detokenize`: call them in a thread pool."""
        return self._admission.prompts.tokenize(prompt, add_special_tokens)

    def detokenize(self, tokens: list[int]) -> str:
        self._admission.prompts.need_text("tokens")
        self._admission.prompts.check_ids(tokens, "tokens")
        detokenizer = Detokenizer(self.tokenizer)
        return "".join(map(detokenizer.feed, tokens)) + detokenizer.flush()

    def close(self) -> None:
        """Stops the threads and the grammar checker. It does not stop the engine."""
        self._admission.close()
        self._images.close()
        self.thread_pools.close()


async def handshake(config: Config, engine: Backend) -> tuple[Ready, Metadata]:
    """Waits for the engine to load, and meanwhile reads the tokenizer and its like."""
    warn_of_workloads(config)
    models = config.models

    def read() -> tuple[Metadata, Vocabulary]:
        metadata = (Metadata.miniature if config.debug.miniature else Metadata.load)(models)
        return metadata, metadata.vocabulary()

    # Nothing is downloaded for a model that is refused. Local files are read at once, as a core
    # is idle while the engine imports torch, and none is while it packs the weights.
    is_local = all(map(is_there, (models.location, models.tokenizer_path or models.location)))
    early = asyncio.create_task(asyncio.to_thread(read)) if is_local else None
    try:
        await engine.wait_until_fits()
        metadata, vocabulary = await (early or asyncio.to_thread(read))
        return await engine.wait_until_ready(vocabulary), metadata
    except BaseException:
        if early:
            early.cancel()  # this also drops its error, as the engine's comes first
        engine.close()
        raise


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
        self.prompts = prompts
        self.tokenizer = tokenizer
        self.usage = Usage(prompt_tokens=sum(len(prompt.tokens) for prompt in prompts))
        self._engine = engine
        self._observers = observers
        self._serve = serve
        self._choices = [(prompt, request) for prompt in prompts for request in prompt.requests]
        self._timers: list[_ChoiceTimer] = []
        self._unfinished: dict[int, tuple[OutputPipeline, _ChoiceTimer]] = {}
        self._buffered: dict[int, Output] = {}
        self._outputs: list[tuple[Output, float]] = []
        self._changed = asyncio.Event()

    def __enter__(self) -> None:
        self._engine.submit([request for _, request in self._choices], self._take)
        for index, (prompt, request) in enumerate(self._choices):
            self._timers.append(timer := _ChoiceTimer(self._observers))
            self._unfinished[request.id] = self._pipeline(index, prompt), timer

    def __exit__(self, *_: object) -> None:
        self.abort()
        if self._serve.log_requests and self._choices:
            self._log()

    def prompt_of(self, event: Event) -> AdmittedPrompt:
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

    def _pipeline(self, index: int, prompt: AdmittedPrompt) -> OutputPipeline:
        params, markup = prompt.params, prompt.layout.markup
        skipped = self.tokenizer.special_outside(markup) if params.skip_special_tokens else None
        return OutputPipeline(
            index,
            Detokenizer(self.tokenizer, prompt.tokens, skipped or frozenset()),
            StopStrings(params.stop_strings, kept=params.include_stop_str_in_output),
            params.min_tokens,
            OutputParser(prompt.layout) if markup else None,
        )

    def _take(self, output: Output) -> None:
        """Token by token, so that a stream has the same chunks however many drafts were right."""
        receive = self._receive if self._serve.stream_interval == 1 else self._buffer
        for each in output.by_token():
            receive(each)

    def _receive(self, output: Output) -> None:
        self._outputs.append((output, time.monotonic()))
        self._changed.set()

    def _buffer(self, output: Output) -> None:
        """Passes a choice's first output on at once, and then serve.stream_interval at a time."""
        if held := self._buffered.get(output.id):
            output.tokens = [*held.tokens, *output.tokens]
            output.logprobs = [*held.logprobs, *output.logprobs]
            output.accepted_drafts += held.accepted_drafts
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
            self.usage.accepted_drafts += min(output.accepted_drafts, count)  # a stop may cut it
            timer.tokens(count, arrived)
        if event.first and self.prompt_of(event).requests[0].id == output.id:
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


class PoolingJob:
    """Requests that each give one vector or score."""

    def __init__(
        self,
        requests: list[Request],
        engine: Backend,
        observers: Sequence[Observer],
        logged_as: str | None,
    ) -> None:
        self.requests = requests
        self.tokens = sum(len(request.prompt) for request in requests)
        self._engine, self._observers, self._logged_as = engine, observers, logged_as

    async def run(self, on_finish: Callable[[], object] = lambda: None) -> list[bytes]:
        """Each one's float32 values, in order. Cancelling it aborts those that are unfinished."""
        results: dict[int, bytes] = {}
        failures: list[Output] = []
        done, began = asyncio.Event(), time.monotonic()

        def take(output: Output) -> None:
            if output.queued is not None:
                for observer in self._observers:
                    observer.queued(output.queued)
            if output.finish == "error":
                failures.append(output)
            elif output.finish:
                results[output.id] = output.pooled
                self._finished(1, began, "stop")
                on_finish()
            if failures or len(results) == len(self.requests):
                done.set()

        self._engine.submit(self.requests, take)
        try:
            if self.requests:
                await done.wait()
        finally:
            left = [request.id for request in self.requests if request.id not in results]
            self._engine.abort(left)
            reason = "error" if failures else "abort" if left else "stop"
            self._finished(len(left), began, reason)
            if self._logged_as:
                sizes = (len(self.requests), self.tokens, time.monotonic() - began)
                line = "Request %r: inputs=%d prompt_tokens=%d total=%.3fs finish=%s"
                log.info(line, self._logged_as, *sizes, reason)
        if failures:
            raise (RequestError if failures[0].refused else EngineError)(failures[0].error)
        return [results[request.id] for request in self.requests]

    def _finished(self, count: int, began: float, reason: str) -> None:
        for observer in self._observers:
            for _ in range(count):
                observer.finished(time.monotonic() - began, reason)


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


def size_class(size: int) -> int:
    """0 for small, 1 for medium and 2 for large."""
    return bisect_left((SMALL, MEDIUM), size)


class TextThreadPools:
    """Threads for parsing and tokenizing, with a pool for each size class.

    So a large request stalls neither the event loop nor a smaller request. Large work runs one at
    a time, which bounds its memory.
    """

    def __init__(self, threads: int) -> None:
        self._plain = [ThreadPoolExecutor(count, "chitu-text") for count in (threads, threads, 1)]
        counts = (_WAITING_THREADS, _WAITING_THREADS, 1)
        self._waiting = [ThreadPoolExecutor(count, "chitu-wait") for count in counts]

    async def run(self, size: int, work: Callable[[], T], *, waits: bool = False) -> T:
        """`size` is the bytes that it reads or writes.

        Work that `waits` for a child process, to check a grammar or resize an image, may be slow
        at any size.
        """
        pool = (self._waiting if waits else self._plain)[size_class(size)]
        try:
            return await asyncio.get_running_loop().run_in_executor(pool, work)
        finally:
            if size > MEDIUM:  # or its thread's heap stays as large as the largest request made it
                pool.submit(trim_heap)

    async def run_unless_small(self, size: int, work: Callable[[], T]) -> T:
        """For work whose time follows its size: small work is not worth a thread."""
        return work() if size <= SMALL else await self.run(size, work)

    def close(self) -> None:
        for pool in (*self._plain, *self._waiting):
            pool.shutdown(wait=False)
