"""One request's place among the stored responses: what it recalls, and what it leaves."""

from collections.abc import Iterator

import msgspec

from chitu.frontend.errors import RequestError
from chitu.server.generating import Json
from chitu.server.openai.responses_items import type_of
from chitu.server.openai.responses_store import ResponseStore, StoredItem, StoredResponse
from chitu.server.response import fresh_id

_MAX_ID = 128  # characters


class Turn:
    """It holds on to what it recalls, which may be deleted while the request waits."""

    def __init__(
        self, store: ResponseStore, owner: str, previous: str | None, items: list[Json]
    ) -> None:
        self._store, self._owner, self._previous = store, owner, previous
        chain = store.chain(owner, previous) if previous else []
        self._earlier = [item for response in chain for item in response.items]
        self._own = [self._resolved(item, index) for index, item in enumerate(items)]
        recalled = (item for item in [*self._earlier, *self._own] if isinstance(item, StoredItem))
        self.recalled_bytes = sum(len(item.json) for item in recalled)
        self._input: list[StoredItem] = []

    def items(self) -> Iterator[tuple[str, Json]]:
        """The whole history, each item with the field that brought it."""
        for item in self._earlier:
            yield "previous_response_id", _decoded(item)
        for index, own in enumerate(self._own):
            yield f"input[{index}]", _decoded(own)

    def settle(self, *, store: bool) -> None:
        """Once the items have proved valid, keeps only what `save` needs."""
        taken = {item.id for item in self._earlier}
        for item in map(_decoded, self._own if store else []):
            listed = _as_listed(item)
            id_ = listed.get("id")
            # Pages of input items go by id, so no two may share one.
            if not (isinstance(id_, str) and 0 < len(id_) <= _MAX_ID) or id_ in taken:
                listed["id"] = fresh_id("msg" if listed["type"] == "message" else "item")
            taken.add(listed["id"])
            self._input.append(_encoded(listed))
        self._earlier, self._own = [], []

    def save(self, response: Json) -> bool:
        """Whether there was room for it."""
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
        said = {"type": "output_text", "annotations": []}
        part = said if item["role"] == "assistant" else {"type": "input_text"}
        listed["content"] = [part | {"text": text or ""}]
    return listed


def _encoded(item: Json) -> StoredItem:
    return StoredItem(item["id"], msgspec.json.encode(item))


def _decoded(item: Json | StoredItem) -> Json:
    return msgspec.json.decode(item.json, type=Json) if isinstance(item, StoredItem) else item
