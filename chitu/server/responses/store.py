"""Stored responses: in memory, separate for each API key, and within one budget of bytes."""

import threading
from collections import OrderedDict
from collections.abc import Iterator

import msgspec
from msgspec import Struct
from starlette.exceptions import HTTPException

from chitu.frontend.errors import RequestError
from chitu.server.body import Json
from chitu.server.responses.request import type_of
from chitu.server.serving import random_id

# What Python's objects and the indexes take beside the JSON, rounded up.
_RESPONSE_BYTES, _ITEM_BYTES = 1024, 512
_MAX_SHOWN = 128  # characters of an id

_MAX_ID = 128  # characters


class StoredItem(Struct, frozen=True):
    id: str
    json: bytes


class StoredResponse(Struct, frozen=True, kw_only=True):
    """It holds only its own turn, so a chain takes memory in proportion to its length."""

    id: str
    previous: str | None
    head: bytes  # the response's JSON, without its output
    input: list[StoredItem]
    output: list[StoredItem]

    @property
    def items(self) -> list[StoredItem]:
        return self.input + self.output


class _OwnerResponses:
    """One owner's responses, the least recently used first."""

    def __init__(self) -> None:
        self.responses: OrderedDict[str, StoredResponse] = OrderedDict()
        self.holders: dict[str, dict[str, StoredItem]] = {}  # by item id, then by response id
        self.size = 0

    def add(self, response: StoredResponse) -> None:
        self.responses[response.id] = response
        self.size += _size(response)
        for item in response.items:
            self.holders.setdefault(item.id, {})[response.id] = item

    def use(self, id_: str) -> StoredResponse:
        if id_ not in self.responses:
            raise _not_found("response", id_)
        self.responses.move_to_end(id_)
        return self.responses[id_]

    def remove(self, id_: str) -> None:
        response = self.responses.pop(id_)
        self.size -= _size(response)
        for item_id in {item.id for item in response.items}:
            del self.holders[item_id][id_]
            if not self.holders[item_id]:
                del self.holders[item_id]


class ResponseStore:
    """Evicts from the owner who holds the most, so that each can count on an equal share.

    It is thread-safe. Another owner's id gets the same 404 as an unknown one.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._by_owner: dict[
            str, _OwnerResponses
        ] = {}  # as many as there are keys, and one for no key
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        return sum(owned.size for owned in self._by_owner.values())

    def add(self, owner: str, response: StoredResponse) -> bool:
        """Returns whether it was stored. One that would itself be evicted evicts nothing."""
        size = _size(response)
        with self._lock:
            own = self._of_owner(owner)
            others = (owned.size for owned in self._by_owner.values() if owned is not own)
            if size + sum(min(size, held) for held in others) > self.limit:
                return False
            own.add(response)
            while self.size > self.limit:
                largest = max(self._by_owner.values(), key=lambda owned: owned.size)
                largest.remove(next(iter(largest.responses)))
            return True

    def get(self, owner: str, id_: str) -> StoredResponse:
        with self._lock:
            return self._of_owner(owner).use(id_)

    def chain(self, owner: str, id_: str) -> list[StoredResponse]:
        """The response and all that it continues, from the first. It is whole, or an error."""
        with self._lock:
            owned = self._of_owner(owner)
            chain = [owned.use(id_)]
            while previous := chain[-1].previous:
                if previous not in owned.responses:
                    raise HTTPException(
                        404,
                        f"The response {id_} continues {previous}, which was deleted or dropped "
                        "to make room. Send the whole history as input.",
                    )
                chain.append(owned.use(previous))
            return chain[::-1]

    def item(self, owner: str, id_: str) -> StoredItem:
        with self._lock:
            owned = self._of_owner(owner)
            if id_ not in owned.holders:
                raise _not_found("item", id_)
            holder, item = next(reversed(owned.holders[id_].items()))
            owned.use(holder)
            return item

    def delete(self, owner: str, id_: str) -> None:
        with self._lock:
            owned = self._of_owner(owner)
            owned.remove(owned.use(id_).id)

    def _of_owner(self, owner: str) -> _OwnerResponses:
        return self._by_owner.setdefault(owner, _OwnerResponses())


def _size(response: StoredResponse) -> int:
    items = sum(_ITEM_BYTES + len(item.id) + len(item.json) for item in response.items)
    return _RESPONSE_BYTES + len(response.head) + items


def _not_found(what: str, id_: str) -> HTTPException:
    return HTTPException(
        404,
        f"No stored {what} has the id {id_[:_MAX_SHOWN]!r}. Responses are kept in memory until "
        "they are deleted, serve.response_store_bytes runs out, or the server restarts.",
    )


class StoredContext:
    """The stored items that a request refers to, and the input that its response will store.

    It keeps references to the items, since they may be deleted while the request waits.
    """

    def __init__(
        self, store: ResponseStore, owner: str, previous: str | None, items: list[Json]
    ) -> None:
        self._store, self._owner, self._previous = store, owner, previous
        chain = store.chain(owner, previous) if previous else []
        self._earlier = [item for response in chain for item in response.items]
        self._own = [self._resolved(item, index) for index, item in enumerate(items)]
        stored = (item for item in [*self._earlier, *self._own] if isinstance(item, StoredItem))
        self.stored_bytes = sum(len(item.json) for item in stored)
        self._input: list[StoredItem] = []

    def items(self) -> Iterator[tuple[str, Json]]:
        """The whole history, each item with the field that brought it."""
        for item in self._earlier:
            yield "previous_response_id", _decoded(item)
        for index, own in enumerate(self._own):
            yield f"input[{index}]", _decoded(own)

    def prepare_save(self, *, store: bool) -> None:
        """Once the items have proved valid, keeps only what `save` needs."""
        taken = {item.id for item in self._earlier}
        for item in map(_decoded, self._own if store else []):
            listed = _as_listed(item)
            id_ = listed.get("id")
            # Pages of input items go by id, so no two may share one.
            if not (isinstance(id_, str) and 0 < len(id_) <= _MAX_ID) or id_ in taken:
                listed["id"] = random_id("msg" if listed["type"] == "message" else "item")
            taken.add(listed["id"])
            self._input.append(_encoded(listed))
        self._earlier, self._own = [], []

    def save(self, response: Json) -> bool:
        """Returns whether there was room for it."""
        stored = StoredResponse(
            id=response["id"],
            previous=self._previous,
            head=msgspec.json.encode(response | {"output": []}),
            input=self._input,
            output=list(map(_encoded, response["output"])),
        )
        return self._store.add(self._owner, stored)

    def _resolved(self, item: Json, index: int) -> Json | StoredItem:
        if type_of(item) != "item_reference":
            return item
        if not isinstance(id_ := item.get("id"), str):
            raise RequestError("A reference needs an id.", f"input[{index}]")
        return self._store.item(self._owner, id_)


def _as_listed(item: Json) -> Json:
    """With the fields that a request may leave out, and a reply may not."""
    listed = item | {"type": type_of(item), "status": item.get("status") or "completed"}
    if listed["type"] == "message" and not isinstance(text := item.get("content"), list):
        output_part = {"type": "output_text", "annotations": []}
        part = output_part if item["role"] == "assistant" else {"type": "input_text"}
        listed["content"] = [part | {"text": text or ""}]
    return listed


def _encoded(item: Json) -> StoredItem:
    return StoredItem(item["id"], msgspec.json.encode(item))


def _decoded(item: Json | StoredItem) -> Json:
    return msgspec.json.decode(item.json, type=Json) if isinstance(item, StoredItem) else item
