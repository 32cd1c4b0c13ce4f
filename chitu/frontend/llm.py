"""A model in a Python program, on the same engine and pipeline as the server."""

import asyncio
import os
import struct
import sys
import threading
import weakref
from array import array
from collections import Counter
from collections.abc import (
    AsyncIterator,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import islice
from queue import SimpleQueue
from typing import Any, Self, TypeVar

import tokenizers
import uvloop

from chitu.checkpoint import open_checkpoint
from chitu.checkpoint.adapter import open_adapter
from chitu.compat.translation import config_for, plain
from chitu.config.rules import without_workloads
from chitu.config.schema import Config
from chitu.config.sources import is_gguf
from chitu.errors import ChituError
from chitu.frontend.adapters import ModelSpec, with_adapters
from chitu.frontend.backend import engine_clients
from chitu.frontend.client import Generation, PoolingJob
from chitu.frontend.errors import RequestError, UnavailableError, checked, naming_prompt
from chitu.frontend.models import ServedModels
from chitu.frontend.pooling import EmbeddingParams, PoolingInput, PoolingParams, ScoringParams
from chitu.frontend.process import EngineProcess
from chitu.frontend.prompts import Prompt
from chitu.frontend.request import Chat, SamplingParams, checked_params
from chitu.frontend.results import (
    EmbeddingOutput,
    LoRARequest,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    check_other_arguments,
    conversation_batch,
    params_for,
    prompt_batch,
    read_prompt,
    request_output,
)
from chitu.protocol.messages import Adapter, Task
from chitu.text.conversation import Event, OutputPiece
from chitu.text.loading import load_template
from chitu.text.tokenizer import NO_TEXT, Tokenizer
from chitu.utils.paths import expand_home
from chitu.utils.processes import setup_logging

T = TypeVar("T")
P = TypeVar("P", bound=PoolingParams)


UseTqdm = bool | Callable[..., Any] | None
AnyPrompt = str | Sequence[int] | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = str | LoRARequest | Sequence[str | LoRARequest | None] | None
Reader = Callable[[Any, SamplingParams], tuple[Prompt, SamplingParams]]


class LLM:
    """`model` is a preset, folder, Hub id or GGUF model, with overrides; or a whole Config.
    An override may also be one of vLLM's arguments.

    The engine is a child process. It ends with `close`, or with this object.
    """

    def __init__(self, model: str | os.PathLike[str] | Config, **overrides: Any) -> None:
        if not isinstance(model, Config):
            config = config_for(os.fspath(model), **overrides)
        elif overrides:
            raise TypeError("A Config is complete, and takes no overrides.")
        else:
            config = without_workloads(model)  # those are for the script that has made it
        setup_logging("front", config.serve.log_level)
        spec = with_adapters(config)
        self._config = config = spec.config
        self._opened: dict[LoRARequest, Adapter] = {}
        self._hf_tokenizer: Any = None
        with ExitStack() as stack:
            process = stack.enter_context(closing(EngineProcess(config)))
            self._loop = stack.enter_context(closing(_BackgroundLoop()))
            self._models = self._loop.run(_connect(spec, process))
            [self._client] = self._models.clients
            stack.callback(self._client.close)
            self._close = weakref.finalize(self, stack.pop_all().close)

    def generate(
        self,
        prompts: AnyPrompt | Sequence[AnyPrompt],
        sampling_params: Params = None,
        *,
        use_tqdm: UseTqdm = None,
        lora_request: Adapters = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """A result for each prompt: a text, a list of ids, a TextPrompt or a TokensPrompt."""
        check_other_arguments(others)
        generation = self._admit(prompt_batch(prompts), sampling_params, read_prompt, lora_request)
        return self._complete(generation, use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        use_tqdm: UseTqdm = None,
        lora_request: Adapters = None,
        documents: Sequence[Mapping[str, Any]] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: dict[str, Any] | None = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """A result for each conversation: a list of messages in OpenAI's form."""
        check_other_arguments(others)
        read = _chat_reader(
            documents=documents,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=chat_template_kwargs,
        )
        generation = self._admit(conversation_batch(messages), sampling_params, read, lora_request)
        return self._complete(generation, use_tqdm)

    def stream_chat(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None = None,
        *,
        chat_template_kwargs: dict[str, Any] | None = None,
        on_reasoning: Callable[[str], object] | None = None,
        lora_request: str | LoRARequest | None = None,
    ) -> Generator[str, None, None]:
        """One reply's text, as it is made. Closing the iterator stops the reply."""
        if sampling_params and sampling_params.n != 1:
            raise RequestError("A stream of text holds one choice.", "n")
        read = _chat_reader(chat_template_kwargs=chat_template_kwargs)
        generation = self._admit([plain(messages)], sampling_params, read, lora_request)
        for piece in self._loop.iterate(_pieces(generation)):
            if piece.kind == "text":
                yield piece.text
            elif on_reasoning:
                on_reasoning(piece.text)

    def embed(
        self, prompts: AnyPrompt | Sequence[AnyPrompt], *, use_tqdm: UseTqdm = None, **fields: Any
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """A vector for each text or list of ids. The fields are those of /v1/embeddings."""
        self._check_task("embed")
        params = _pooling_params(fields, EmbeddingParams)
        texts = [read_prompt(each, SamplingParams())[0] for each in prompt_batch(prompts)]
        pooling = self._client.pooling
        job, vectors = self._pool(pooling.texts(texts, params), use_tqdm)
        values = (array("f", v).tolist() for v in pooling.shorten(vectors, params.dimensions))
        return _pooling_outputs(job, map(EmbeddingOutput, values))

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        *,
        use_tqdm: UseTqdm = None,
        **fields: Any,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """A score for each document, against one query or against a query of its own."""
        self._check_task("score")
        params = _pooling_params(fields, ScoringParams)
        firsts, seconds = (checked(prompt_batch(each), list[str]) for each in (queries, documents))
        firsts = firsts * len(seconds) if len(firsts) == 1 else firsts
        if len(firsts) != len(seconds):
            raise RequestError(f"There are {len(firsts)} queries but {len(seconds)} documents.")
        pairs = self._client.pooling.pairs(list(zip(firsts, seconds, strict=True)), params)
        job, scores = self._pool(pairs, use_tqdm)
        return _pooling_outputs(job, (ScoringOutput(*struct.unpack("<f", each)) for each in scores))

    def get_tokenizer(self) -> Any:
        """transformers' tokenizer for the model. Changing it does not change the model's own."""
        if self._hf_tokenizer is None:
            self._hf_tokenizer = _load_hf_tokenizer(self._config, self._client.tokenizer)
        return self._hf_tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """With what the checkpoint's generation_config.json asks for."""
        defaults = self._client.defaults
        length: dict[str, Any] = {"max_tokens": defaults.max_tokens} if defaults.max_tokens else {}
        return SamplingParams(**defaults.sampling | length)

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _admit(
        self, batch: Sequence[Any], params: Params, read: Reader, lora: Adapters
    ) -> Generation:
        self._check_task("generate")
        chosen = lora if isinstance(lora, list | tuple) else [lora] * len(batch)
        if len(chosen) != len(batch):
            raise RequestError(
                f"A list needs an entry for each of {len(batch)} prompts.", "lora_request"
            )
        adapters = list(map(self._adapter, chosen))
        prompts = []
        for index, given in enumerate(zip(batch, params_for(len(batch), params), strict=True)):
            with naming_prompt(index, len(batch)):
                prompt, own = read(*given)
                prompts.append((prompt, checked_params(own)))
        return self._loop.run(self._client.admit(prompts, adapters=adapters))

    def _adapter(self, choice: object) -> Adapter | None:
        if choice is None:
            return self._models.find(None).adapter
        if isinstance(choice, str):
            if choice not in self._models.targets:
                raise self._models.unknown(choice)
            return self._models.targets[choice].adapter
        if not isinstance(choice, LoRARequest):
            raise RequestError(
                "It must be an adapter's name, or a chitu.LoRARequest.", "lora_request"
            )
        if not self._client.ready.lora_slots:
            raise RequestError("It needs LLM(..., enable_lora=True).", "lora_request")
        if choice not in self._opened:
            self._opened[choice] = open_adapter(os.fspath(choice.lora_path)).adapter
        return self._opened[choice]

    def _check_task(self, task: Task) -> None:
        if (own := self._client.ready.task) != task:  # each task has a method of its name
            raise RequestError(f"{self._client.model} can't {task}: it is for LLM.{own}.")

    def _pool(
        self, inputs: Iterator[PoolingInput], use_tqdm: UseTqdm
    ) -> tuple[PoolingJob, list[bytes]]:
        job = self._loop.run(self._client.admit_pooling(inputs))
        with _progress_bar(len(job.requests), use_tqdm) as advance:
            return job, self._loop.run(job.run(advance))

    def _complete(self, generation: Generation, use_tqdm: UseTqdm) -> list[RequestOutput]:
        ended: Counter[int] = Counter()
        with _progress_bar(len(generation.prompts), use_tqdm) as advance:

            def count(event: Event) -> None:
                prompt = generation.prompt_of(event)
                ended[id(prompt)] += 1
                if ended[id(prompt)] == prompt.params.n:
                    advance()

            return self._loop.run(_results(generation, count))


def _pooling_params(fields: dict[str, Any], kind: type[P]) -> P:
    for name in fields.keys() - kind.__struct_fields__:
        raise TypeError(f"There is no argument {name!r}.")
    return checked(
        {name: value for name, value in plain(fields).items() if value is not None}, kind
    )


def _pooling_outputs(job: PoolingJob, outputs: Iterable[T]) -> list[PoolingRequestOutput[T]]:
    return [
        PoolingRequestOutput(request_id=str(each.id), prompt_token_ids=each.prompt, outputs=output)
        for each, output in zip(job.requests, outputs, strict=True)
    ]


async def _results(
    generation: Generation, on_finish: Callable[[Event], None]
) -> list[RequestOutput]:
    with generation:
        choices = iter(await generation.whole(on_finish))
    return [
        request_output(prompt, list(islice(choices, prompt.params.n)), generation.tokenizer)
        for prompt in generation.prompts
    ]


async def _pieces(generation: Generation) -> AsyncIterator[OutputPiece]:
    with generation:
        async for events in generation.steps():
            for event in events:
                for piece in event.pieces:
                    yield piece


def _chat_reader(**fields: object) -> Reader:
    shared = plain(fields)
    return lambda messages, params: (
        checked(shared | {"messages": messages}, Chat).conversation(),
        params,
    )


async def _connect(spec: ModelSpec, process: EngineProcess) -> ServedModels:
    return await ServedModels.connect([spec], engine_clients([process]))


@contextmanager
def _progress_bar(total: int, use_tqdm: UseTqdm) -> Iterator[Callable[[], object]]:
    """Yields the callback for a finished prompt. None shows a transient bar on a terminal."""
    if not (use_tqdm or (use_tqdm is None and sys.stderr and sys.stderr.isatty())):
        yield lambda: None
        return
    from tqdm import tqdm

    make = use_tqdm if callable(use_tqdm) else tqdm
    options = {"leave": False} if use_tqdm is None else {}
    with closing(make(total=total, desc="Prompts", **options)) as bar:
        yield lambda: bar.update(1)


def _load_hf_tokenizer(config: Config, own: Tokenizer) -> Any:
    """With the chat template that `chat` uses. `own` is the tokenizer that the front has loaded."""
    if not own.has_text:
        raise ChituError(NO_TEXT)
    try:
        import transformers
    except ImportError:
        raise ChituError("get_tokenizer() needs transformers: pip install transformers") from None
    model = config.models
    location = model.tokenizer_path or model.location
    if config.debug.miniature or is_gguf(location):
        backend = tokenizers.Tokenizer.from_str(own.to_json() or "")
        wrap: Any = transformers.PreTrainedTokenizerFast
        tokenizer = wrap(tokenizer_object=backend, **own.named_tokens)
        tokenizer.chat_template = None if config.debug.miniature else load_template(model)
    else:
        # The files at hand need no network, but a checkpoint's code is not among them.
        source = (
            expand_home(location)
            if model.trust_remote_code
            else open_checkpoint(location).hf_folder()
        )
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                source.as_posix(), trust_remote_code=model.trust_remote_code
            )
        except Exception as error:  # it may run the checkpoint's code, which may raise anything
            cause = str(error).strip().partition("\n")[0]
            raise ChituError(
                f"transformers can't load the tokenizer of {location}: {cause}"
            ) from error
    if template := model.chat_template or (config.debug.miniature and "chatml"):
        tokenizer.chat_template = load_template(replace(model, chat_template=template))
    return tokenizer


class _BackgroundLoop:
    """An event loop on its own thread, so that a caller may block even inside another loop.

    A caller that stops waiting, by Ctrl-C or otherwise, cancels what it was waiting for.
    """

    def __init__(self) -> None:
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="chitu", daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        if self._loop.is_closed():
            work.close()
            raise UnavailableError("This LLM has been closed.")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def iterate(self, items: AsyncIterator[T]) -> Iterator[T]:
        queue: SimpleQueue[tuple[T] | None] = SimpleQueue()

        async def pump() -> None:
            async for item in items:
                queue.put((item,))

        future = asyncio.run_coroutine_threadsafe(pump(), self._loop)
        future.add_done_callback(lambda _: queue.put(None))
        try:
            while entry := queue.get():
                yield entry[0]
            future.result()
        finally:
            future.cancel()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def _serve(self) -> None:
        self._loop.run_forever()
        if tasks := asyncio.all_tasks(self._loop):
            for task in tasks:
                task.cancel()
            self._loop.run_until_complete(asyncio.wait(tasks))
        self._loop.close()
