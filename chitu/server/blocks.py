"""A reply as a list of blocks, each opened, grown and closed in turn by named events.

Anthropic's Messages and OpenAI's Responses both have this shape.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import msgspec
from msgspec import Struct

from chitu.frontend.generation import Generation
from chitu.server.generating import Json
from chitu.server.response import fresh_id
from chitu.text.conversation import Event, Kind, Piece


class Block(Struct):
    index: int
    id: str
    head: Piece
    parts: list[str]

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlockReply(ABC):
    """It holds one choice. The whole body is what the stream's events add up to."""

    id_prefixes: ClassVar[dict[Kind, str]]
    repeats: ClassVar[bool] = False

    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self.blocks: list[Block] = []
        self.last: Event | None = None  # once the choice has finished

    @abstractmethod
    def body(self) -> Json:
        """The reply as far as it has got."""

    @abstractmethod
    def started(self) -> list[Json]: ...

    @abstractmethod
    def opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def grew(self, block: Block, text: str) -> Json | None: ...

    @abstractmethod
    def closed(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def finished(self) -> list[Json]: ...

    @abstractmethod
    def failed(self, error: Exception) -> list[Json]: ...

    def id_prefix(self, head: Piece) -> str:
        return self.id_prefixes[head.kind]

    def whole(self, choices: list[Event]) -> bytes:
        self.step(choices)
        return msgspec.json.encode(self.body())

    def step(self, events: list[Event]) -> bytes:
        return b"".join([self.frame(each) for event in events for each in self._advance(event)])

    def end(self) -> bytes:
        return b"".join(map(self.frame, self.finished()))

    def error(self, error: Exception) -> bytes:
        return b"".join(map(self.frame, self.failed(error)))

    def frame(self, event: Json) -> bytes:
        return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), msgspec.json.encode(event))

    def _advance(self, event: Event) -> Iterator[Json]:
        blocks = self.blocks
        if event.first:
            yield from self.started()
        for piece in event.pieces:
            if not (blocks and piece.continues(blocks[-1].head)):
                if blocks:
                    yield from self.closed(blocks[-1])
                blocks.append(Block(len(blocks), fresh_id(self.id_prefix(piece)), piece, []))
                yield from self.opened(blocks[-1])
            if piece.text:
                blocks[-1].parts.append(piece.text)
                if delta := self.grew(blocks[-1], piece.text):
                    yield delta
        if event.finish_reason:
            self.last = event
            if blocks:
                yield from self.closed(blocks[-1])
