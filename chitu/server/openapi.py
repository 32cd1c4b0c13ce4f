"""Describes request bodies for /openapi.json. FastAPI can't: the routes decode with msgspec."""

from typing import Any

import msgspec

Schema = dict[str, Any]


def documented(*structs: type, media_type: str = "application/json") -> Schema:
    """A route's `openapi_extra`. Its body has the fields of all `structs`; later ones win."""
    references, definitions = msgspec.json.schema_components(structs, ref_template="{name}")
    properties: Schema = {}
    required: set[str] = set()
    for reference in references:
        schema = _inline(reference, definitions)
        properties |= schema["properties"]
        required = required - schema["properties"].keys() | set(schema["required"])
    body = {"type": "object", "properties": properties, "required": sorted(required)}
    return {"requestBody": {"required": True, "content": {media_type: {"schema": body}}}}


def _inline(node: Any, definitions: dict[str, Schema]) -> Any:
    """Without references, since each dialect has its own Message, Tool and so on."""
    match node:
        case {"$ref": str(name), **siblings}:
            # Where a type holds itself, it is described as anything.
            return _inline(definitions[name] | siblings, definitions | {name: {}})
        case dict():
            return {
                key: _inline(value, definitions)
                for key, value in node.items()
                if key != "discriminator"  # it points to the definitions by name
            }
        case list():
            return [_inline(item, definitions) for item in node]
    return node
