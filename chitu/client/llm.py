"""A model in a Python program, on the same engine and pipeline as the server."""

import operator
import os
import weakref
from collections.abc import AsyncIterator, Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import islice
from typing import Any, Self

from chitu.client.background import BackgroundLoop
from chitu.client.client import Client
from chitu.client.engine import Engine
from chitu.client.errors import RequestError, checked
from chitu.client.generation import Generation
from chitu.client.messages import Chat
from chitu.client.params import SamplingParams
from chitu.client.process import EngineProcess
from chitu.client.prompts import Prompt
from chitu.client.results import RequestOutput, request_output
from chitu.config.compose import config_for
from chitu.config.rules import without_workloads
from chitu.config.schema import Config
from chitu.logs import setup_logging
from chitu.text.conversation import Conversation
from chitu.text.events import Piece

AnyPrompt = str | Sequence[int] | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """`model` is a preset, a folder or a Hub id, with overrides of its config; or a whole Config.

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
        with ExitStack() as stack:
            process = stack.enter_context(closing(EngineProcess(config)))
            self._loop = stack.enter_context(closing(BackgroundLoop()))
            self._client = self._loop.run(_connect(config, process))
            stack.callback(self._client.close)
            self._close = weakref.finalize(self, stack.pop_all().close)

    def generate(
        self, prompts: AnyPrompt | Sequence[AnyPrompt], sampling_params: Params = None
    ) -> list[RequestOutput]:
        """A result for each prompt: a text, a list of ids or `{"prompt_token_ids": ids}`."""
        return self._complete([_prompt(each) for each in _as_batch(prompts)], sampling_params)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """A result for each conversation: a list of messages in OpenAI's form."""
        batch = messages if messages and not isinstance(messages[0], Mapping) else [messages]
        conversations = [
            _conversation(
                messages=each,
                tools=tools,
                tool_choice=tool_choice,
                parallel_tool_calls=parallel_tool_calls,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                chat_template_kwargs=chat_template_kwargs,
            )
            for each in batch
        ]
        return self._complete(conversations, sampling_params)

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
        conversation = _conversation(messages=messages, chat_template_kwargs=chat_template_kwargs)
        for piece in self._loop.iterate(_pieces(self._admit([conversation], sampling_params))):
            if piece.kind == "text":
                yield piece.text
            elif on_reasoning:
                on_reasoning(piece.text)

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _admit(self, prompts: Sequence[Prompt], params: Params) -> Generation:
        if not isinstance(params, Sequence):
            params = [params or SamplingParams()] * len(prompts)
        if len(params) != len(prompts):
            raise RequestError(f"There are {len(prompts)} prompts but {len(params)} params.")
        return self._loop.run(self._client.admit(list(zip(prompts, params, strict=True))))

    def _complete(self, prompts: Sequence[Prompt], params: Params) -> list[RequestOutput]:
        return self._loop.run(_results(self._admit(prompts, params)))


async def _results(generation: Generation) -> list[RequestOutput]:
    with generation:
        choices = iter(await generation.whole())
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


def _as_batch(prompts: Any) -> Sequence[Any]:
    if isinstance(prompts, str | Mapping):
        return [prompts]
    batch = list(prompts)
    is_one_list_of_ids = batch and not hasattr(batch[0], "__len__")
    return [batch] if is_one_list_of_ids else batch


def _prompt(prompt: Any) -> Prompt:
    if isinstance(prompt, Mapping):
        if prompt.keys() not in ({"prompt"}, {"prompt_token_ids"}):
            raise RequestError("A mapping holds either `prompt` or `prompt_token_ids`.", "prompt")
        [prompt] = prompt.values()
    # `index` takes the integers of NumPy and torch, and no floats.
    return prompt if isinstance(prompt, str) else [operator.index(token) for token in prompt]


def _conversation(**fields: object) -> Conversation:
    return checked(fields, Chat).conversation()


async def _connect(config: Config, process: EngineProcess) -> Client:
    return await Client.connect(config, Engine(process, config.infer))
