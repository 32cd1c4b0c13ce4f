"""Stored responses: in memory, apart for each key, and within one budget of bytes."""

import threading
from collections import OrderedDict

from msgspec import Struct
from starlette.exceptions import HTTPException

# What Python's objects and the indexes take beside the JSON, rounded up.
_RESPONSE_BYTES, _ITEM_BYTES = 1024, 512
_MAX_SHOWN = 128  # characters of an id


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


class _Share:
    """One owner's responses, from the longest unused."""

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
    """Room is made at the cost of whoever holds the most, so an equal share is always safe.

    Threads may share it. What it does not find is a 404, whoever else may have it.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._shares: dict[str, _Share] = {}  # as many as there are keys, and one for no key
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        return sum(share.size for share in self._shares.values())

    def add(self, owner: str, response: StoredResponse) -> bool:
        """Whether it was kept. One that would itself have to go pushes nothing out."""
        size = _size(response)
        with self._lock:
            own = self._share(owner)
            others = (share.size for share in self._shares.values() if share is not own)
            if size + sum(min(size, held) for held in others) > self.limit:
                return False
            own.add(response)
            while self.size > self.limit:
                largest = max(self._shares.values(), key=lambda share: share.size)
                largest.remove(next(iter(largest.responses)))
            return True

    def get(self, owner: str, id_: str) -> StoredResponse:
        with self._lock:
            return self._share(owner).use(id_)

    def chain(self, owner: str, id_: str) -> list[StoredResponse]:
        """The response and all that it continues, from the first. It is whole, or an error."""
        with self._lock:
            share = self._share(owner)
            chain = [share.use(id_)]
            while previous := chain[-1].previous:
                if previous not in share.responses:
                    raise HTTPException(
                        404,
                        f"The response {id_} continues {previous}, which was deleted or dropped "
                        "to make room. Send the whole history as input.",
                    )
                chain.append(share.use(previous))
            return chain[::-1]

    def item(self, owner: str, id_: str) -> StoredItem:
        with self._lock:
            share = self._share(owner)
            if id_ not in share.holders:
                raise _not_found("item", id_)
            holder, item = next(reversed(share.holders[id_].items()))
            share.use(holder)
            return item

    def delete(self, owner: str, id_: str) -> None:
        with self._lock:
            share = self._share(owner)
            share.remove(share.use(id_).id)

    def _share(self, owner: str) -> _Share:
        return self._shares.setdefault(owner, _Share())


def _size(response: StoredResponse) -> int:
    items = sum(_ITEM_BYTES + len(item.id) + len(item.json) for item in response.items)
    return _RESPONSE_BYTES + len(response.head) + items


def _not_found(what: str, id_: str) -> HTTPException:
    return HTTPException(
        404,
        f"No stored {what} has the id {id_[:_MAX_SHOWN]!r}. Responses are kept in memory until "
        "they are deleted, serve.response_store_bytes runs out, or the server restarts.",
    )
