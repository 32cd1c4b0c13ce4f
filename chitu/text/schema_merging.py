"""Merges all that a rewritten schema says about each value, so that objects can be closed.

Closing each part of an `allOf` alone would have it forbid the keys of the others.
"""

from typing import Any

from chitu.text.schema_graph import (
    IN_PLACE,
    Graph,
    Schema,
    Way,
    keys,
    mapped,
    member,
    required,
    stated,
)

_OBJECT = ("properties", "patternProperties", "additionalProperties")
_MERGED = frozenset((*IN_PLACE, *_OBJECT, "required", "prefixItems", "items", "$defs"))


def merged(root: Schema, *, close: bool) -> Schema:
    """With `close`, an object that lists its keys, and is silent on others, gets no others."""
    return _Merger(root, close).finish()


class _Merger:
    def __init__(self, root: Schema, close: bool) -> None:
        self._root, self._graph, self._close = root, Graph(root), close
        self._names: dict[frozenset[object], int] = {}
        self._referred: list[list[Any]] = []

    def finish(self) -> Schema:
        top = self._inline([self._root])
        # The list grows as it is read, which keeps a chain of references off the stack.
        definitions = {str(n): self._inline(parts) for n, parts in enumerate(self._referred)}
        return (top if isinstance(top, dict) else {"allOf": [top]}) | {"$defs": definitions}

    def _all(self, parts: list[Any]) -> Any:
        parts = [part for part in parts if part not in (True, {})]
        if any(part is False for part in parts):
            return False
        if len(parts) == 1 and parts[0].keys() == {"anyOf"}:
            return {"anyOf": [self._all([option]) for option in parts[0]["anyOf"]]}
        if not any(part.keys() & IN_PLACE for part in parts):
            return self._way(parts)
        # It may lead back to itself, so it is made once and referred to.
        named = {part["$ref"] if part.keys() == {"$ref"} else id(part): part for part in parts}
        if (key := frozenset(named)) not in self._names:
            self._names[key] = len(self._referred)
            self._referred.append(list(named.values()))
        return {"$ref": f"#/$defs/{self._names[key]}"}

    def _inline(self, parts: list[Any]) -> Any:
        options = [self._way(way) for way in self._graph.ways({"allOf": parts})]
        return {"anyOf": options} if len(options) > 1 else options[0] if options else False

    def _way(self, way: Way) -> Schema:
        self._graph.spend((1 + len(way)) * (1 + len(keys(way))))
        parts = [{word: node[word] for word in node if word not in _MERGED} for node in way]
        parts += [*self._object(way), self._array(way)]
        whole: Schema = {}
        for part in parts:
            if whole.keys() & part.keys() or (whole.keys() & _OBJECT and part.keys() & _OBJECT):
                whole.setdefault("allOf", []).append(part)
            else:
                whole |= part
        return whole

    def _object(self, way: Way) -> list[Schema]:
        needed = {"required": list(required(way))} if required(way) else {}
        if stated(way, "patternProperties"):  # only llguidance can tell which keys they match
            parts = ({word: node[word] for word in _OBJECT if word in node} for node in way)
            return [needed, *(mapped(part, lambda each: self._all([each])) for part in parts)]
        whole: Schema = {}
        if names := keys(way):
            whole["properties"] = {key: self._all(member(way, key)["allOf"]) for key in names}
        if others := stated(way, "additionalProperties"):
            whole["additionalProperties"] = self._all(others)
        elif self._close and stated(way, "properties"):
            whole["additionalProperties"] = False
        return [needed, whole]

    def _array(self, way: Way) -> Schema:
        whole: Schema = {}
        if length := max(map(len, stated(way, "prefixItems")), default=0):
            self._graph.spend(length * len(way))
            whole["prefixItems"] = [self._all([_item(n, i) for n in way]) for i in range(length)]
        if items := stated(way, "items"):
            whole["items"] = self._all(items)
        return whole


def _item(node: Schema, index: int) -> Any:
    prefix = node.get("prefixItems", ())
    return prefix[index] if index < len(prefix) else node.get("items", True)
