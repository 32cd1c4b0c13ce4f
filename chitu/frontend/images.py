"""Turns a conversation's images into tokens of its prompt, and pixels for the engine."""

import socket
import subprocess
import threading
from collections.abc import Callable
from functools import cached_property
from hashlib import sha256
from importlib.util import find_spec
from multiprocessing.connection import Connection
from typing import Any

from msgspec import msgpack, structs

from chitu.checkpoint import open_checkpoint
from chitu.config.schema import Config
from chitu.errors import ChituError
from chitu.frontend.errors import RequestError
from chitu.frontend.image_urls import read_url
from chitu.frontend.image_worker import Resized, Setup
from chitu.protocol.messages import Image, ImageSpec, Ready
from chitu.text.conversation import IMAGE_MARK, Conversation, Message
from chitu.text.tool_adapter import results_in_call_order
from chitu.utils.processes import start_module

_WORKER_SECONDS = 120  # to start, or for one image
_QUIET = {"TRANSFORMERS_VERBOSITY": "error"}  # or it warns that the worker has no torch
_NO_EXTRA = "the server lacks pillow or transformers: run `pip install pillow transformers`"
_NO_PROCESSOR = "the checkpoint has no preprocessor_config.json"


def _idefics3(image: Resized, tokens: int) -> str:
    edge, body = "<fake_token_around_image>", "<image>" * tokens
    lines = [
        "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{body}" for column in range(image.columns))
        for row in range(image.rows)
    ]
    return "\n".join([*lines, *[""] * bool(lines), f"{edge}<global-img>{body}{edge}"])


def _gemma3(image: Resized, tokens: int) -> str:
    body = f"\n\n<start_of_image>{'<image_soft_token>' * tokens}<end_of_image>\n\n"
    if len(image.tiles) == 1:
        return body
    crops = " ".join([body] * (len(image.tiles) - 1))
    return (
        f"Here is the original image {body} and here are some crops to help you see better {crops}"
    )


# By processor: what a template writes for an image, and what replaces that, given a tile's tokens.
_PLACEHOLDERS: dict[str, tuple[str, Callable[[Resized, int], str]]] = {
    "gemma3": ("<start_of_image>", _gemma3),
    "idefics3": ("<image>", _idefics3),
    "qwen2_vl": ("<|image_pad|>", lambda _, tokens: "<|image_pad|>" * tokens),
}


class Images:
    """Raises RequestError for images that can't be served. It blocks, and threads may share it."""

    def __init__(self, config: Config, ready: Ready) -> None:
        self._config, self._context = config, ready.max_seq_len
        self._spec, self._refusal = ready.images, ready.no_images
        if self._spec and not (find_spec("PIL") and find_spec("transformers")):
            self._spec, self._refusal = None, _NO_EXTRA
        self._lock = threading.Lock()
        self._worker: tuple[subprocess.Popen[bytes], Connection] | None = None

    @property
    def enabled(self) -> bool:
        return not self._why_not()

    def marked(self, conversation: Conversation) -> tuple[Conversation, list[str]]:
        """The conversation with IMAGE_MARK in the place of each image, and their URLs."""
        # Rendering may reorder tools' results, which would part the marks from their URLs.
        ordered = results_in_call_order(conversation.messages)
        parts = [part for message in ordered for part in message.images]
        if reason := self._why_not():
            raise RequestError(f"This model takes no images: {reason}.", "messages")
        if len(parts) > (most := self._config.infer.max_images):
            message = f"They have {len(parts)} images, and infer.max_images is {most}."
            raise RequestError(message, "messages")
        messages = list(map(self._marked, ordered))
        return structs.replace(conversation, messages=messages), [part.url for part in parts]

    def expand(
        self, escaped: str, urls: list[str], too_long: Callable[[int, str], Exception]
    ) -> tuple[str, list[Resized]]:
        """The rendered prompt with all the tokens of each image, and the images."""
        assert self._spec
        placeholder, replacement = _PLACEHOLDERS[self._spec.processor]
        first, *rest = escaped.split(placeholder)
        if len(rest) != len(urls):
            message = (
                f"The chat template wrote {placeholder} for {len(rest)} of {len(urls)} images."
            )
            raise RequestError(message, "messages")
        texts, images, total = [first], [], 0
        for number, (url, after) in enumerate(zip(urls, rest, strict=True), 1):
            try:
                image = self._resize(read_url(url, self._config.serve), self._spec)
            except ChituError as error:
                raise RequestError(f"Image {number} {error}.", "messages") from None
            tokens = image.height * image.width // self._spec.cell**2
            if (total := total + tokens * len(image.tiles)) > self._context:
                raise too_long(total, f"the images alone have at least {total}")
            texts += [replacement(image, tokens), after]
            images.append(image)
        return "".join(texts), images

    def locate(self, tokens: list[int], images: list[Resized]) -> tuple[Image, ...]:
        """Finds each tile's run of tokens in the expanded prompt."""
        assert self._spec
        spec, found = self._spec, []
        places = [at for at, token in enumerate(tokens) if token == spec.token]
        for image in images:
            length = image.height * image.width // spec.cell**2
            header = msgpack.encode([image.height, image.width, image.levels])
            for tile in image.tiles:
                run, places = places[:length], places[length:]
                if len(run) < length or run[-1] - run[0] >= length:
                    raise _mismatch(spec)
                found.append(
                    Image(
                        start=run[0],
                        length=length,
                        digest=sha256(header + tile).digest(),
                        height=image.height,
                        width=image.width,
                        pixels=tile,
                        levels=image.levels,
                        bidirectional=spec.bidirectional,
                    )
                )
        if places:
            raise _mismatch(spec)
        return tuple(found)

    def close(self) -> None:
        if worker := self._worker:
            self._worker = None
            worker[0].kill()
            worker[0].wait()

    @cached_property
    def _settings(self) -> dict[str, Any]:
        """Its first use may download them."""
        return open_checkpoint(self._config.models.location).image_processor_config()

    def _why_not(self) -> str:
        if not self._spec:
            return self._refusal
        try:
            return "" if self._settings else _NO_PROCESSOR
        except ChituError as error:
            return f"its processor's settings can't be read: {error}"

    def _marked(self, message: Message) -> Message:
        text = message.content
        for part in reversed(message.images):
            text = text[: part.at] + IMAGE_MARK + text[part.at + part.stand_in :]
        return structs.replace(message, content=text, images=())

    def _resize(self, data: bytes, spec: ImageSpec) -> Resized:
        with self._lock:
            if not self._worker or self._worker[0].poll() is not None:
                self._start(spec)
            image = self._ask(data)
        if isinstance(image, str):
            raise ChituError(image)
        sides = (image.height, image.width)
        if any(side % spec.cell or spec.side not in (0, side) for side in sides):
            raise ChituError(
                "is given a size by the checkpoint's processor that its tower can't take"
            )
        return image

    def _start(self, spec: ImageSpec) -> None:
        ours, theirs = socket.socketpair()
        with theirs:  # in a group of its own, as a terminal's Ctrl-C is for the parent
            process = start_module(
                "chitu.frontend.image_worker", variables=_QUIET, stdin=theirs, process_group=0
            )
        self._worker = process, Connection(ours.detach())
        setup = Setup(spec, self._settings, self._config.serve.max_image_pixels)
        if error := self._ask(msgpack.encode(setup)):
            self.close()
            raise ChituError(f"can't be read, as transformers' image processor failed: {error}")

    def _ask(self, data: bytes) -> Resized | str:
        assert self._worker
        _, connection = self._worker
        try:
            connection.send_bytes(data)
            if not connection.poll(_WORKER_SECONDS):
                raise TimeoutError
            answer: Resized | str = msgpack.decode(connection.recv_bytes(), type=Resized | str)
        except (EOFError, OSError):
            self.close()
            raise ChituError("could not be decoded: the decoder ended, or took too long") from None
        return answer


def _mismatch(spec: ImageSpec) -> RequestError:
    message = f"The prompt's image tokens, whose id is {spec.token}, do not match its images."
    return RequestError(message, "messages")
