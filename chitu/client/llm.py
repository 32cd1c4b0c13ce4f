"""A model in a Python program, on the same engine and pipeline as the server."""

import os
import weakref
from collections.abc import AsyncIterator, Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import islice
from typing import Any, Self

from chitu.client.background import BackgroundLoop
from chitu.client.client import Client
from chitu.client.engine import Engine
from chitu.client.errors import RequestError, checked, naming_prompt
from chitu.client.generation import Generation
from chitu.client.hf_tokenizer import hf_tokenizer
from chitu.client.inputs import (
    check_other_arguments,
    conversation_batch,
    params_for,
    prompt_batch,
    read_prompt,
)
from chitu.client.messages import Chat
from chitu.client.params import SamplingParams
from chitu.client.process import EngineProcess
from chitu.client.progress import UseTqdm, progress
from chitu.client.prompts import Prompt
from chitu.client.results import RequestOutput, request_output
from chitu.config.compose import config_for
from chitu.config.plain import plain
from chitu.config.rules import without_workloads
from chitu.config.schema import Config
from chitu.logs import setup_logging
from chitu.text.events import Event, Piece

AnyPrompt = str | Sequence[int] | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
Reader = Callable[[Any, SamplingParams], tuple[Prompt, SamplingParams]]


class LLM:
    """`model` is a preset, a folder or a Hub id, with overrides of its config; or a whole Config.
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
        self._config = config
        self._hf_tokenizer: Any = None
        with ExitStack() as stack:
            process = stack.enter_context(closing(EngineProcess(config)))
            self._loop = stack.enter_context(closing(BackgroundLoop()))
            self._client = self._loop.run(_connect(config, process))
            stack.callback(self._client.close)
            self._close = weakref.finalize(self, stack.pop_all().close)

    def generate(
        self,
        prompts: AnyPrompt | Sequence[AnyPrompt],
        sampling_params: Params = None,
        *,
        use_tqdm: UseTqdm = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """A result for each prompt: a text, a list of ids, a TextPrompt or a TokensPrompt."""
        check_other_arguments(others)
        generation = self._admit(prompt_batch(prompts), sampling_params, read_prompt)
        return self._complete(generation, use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        use_tqdm: UseTqdm = None,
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
        generation = self._admit(conversation_batch(messages), sampling_params, read)
        return self._complete(generation, use_tqdm)

    def stream_chat(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None = None,
        *,
        chat_template_kwargs: dict[str, Any] | None = None,
        on_reasoning: Callable[[str], object] | None = None,
    ) -> Generator[str, None, None]:
        """One reply's text, as it is made. Closing the iterator stops the reply."""
        if sampling_params and sampling_params.n != 1:
            raise RequestError("A stream of text holds one choice.", "n")
        read = _chat_reader(chat_template_kwargs=chat_template_kwargs)
        generation = self._admit([plain(messages)], sampling_params, read)
        for piece in self._loop.iterate(_pieces(generation)):
            if piece.kind == "text":
                yield piece.text
            elif on_reasoning:
                on_reasoning(piece.text)

    def get_tokenizer(self) -> Any:
        """transformers' tokenizer for the model. Changing it does not change the model's own."""
        if self._hf_tokenizer is None:
            self._hf_tokenizer = hf_tokenizer(self._config, self._client.tokenizer)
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

    def _admit(self, batch: Sequence[Any], params: Params, read: Reader) -> Generation:
        prompts = []
        for index, given in enumerate(zip(batch, params_for(len(batch), params), strict=True)):
            with naming_prompt(index, len(batch)):
                prompts.append(read(*given))
        return self._loop.run(self._client.admit(prompts))

    def _complete(self, generation: Generation, use_tqdm: UseTqdm) -> list[RequestOutput]:
        with progress(generation, use_tqdm) as on_finish:
            return self._loop.run(_results(generation, on_finish))


async def _results(
    generation: Generation, on_finish: Callable[[Event], None]
) -> list[RequestOutput]:
    with generation:
        choices = iter(await generation.whole(on_finish))
    return [
        request_output(job, list(islice(choices, job.params.n)), generation.tokenizer)
        for job in generation.jobs
    ]


async def _pieces(generation: Generation) -> AsyncIterator[Piece]:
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


async def _connect(config: Config, process: EngineProcess) -> Client:
    return await Client.connect(config, Engine(process, config.infer))
