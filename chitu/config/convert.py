"""Turns a tree of dicts, lists and text into the schema's dataclasses, checking every value.

msgspec checks each leaf. The walk is ours because msgspec ignores a dataclass's unknown keys, and
its lax mode takes neither "64" for `Auto | Count` nor "yes" for a bool.
"""

import math
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from typing import Any, TypeVar, get_args, get_origin

import msgspec
from msgspec import inspect

from chitu.config.schema import UnknownSettingError
from chitu.errors import ChituError

Section = TypeVar("Section")
_WORDS = {
    **dict.fromkeys(["true", "yes", "on"], True),
    **dict.fromkeys(["false", "no", "off"], False),
    **dict.fromkeys(["null", "none"], None),
}


def convert(tree: Any, section: type[Section], key: str = "") -> Section:
    """Keys that the tree lacks take their defaults. `key` is the section's own, for messages."""
    assert is_dataclass(section)
    if tree is None:  # a heading with every line under it commented out
        tree = {}
    if not isinstance(tree, dict):
        raise _invalid(key, section, tree)
    prefix = f"{key}." if key else ""
    known = {field.name: field for field in fields(section)}
    for name, value in tree.items():
        if name not in known:
            siblings = [prefix + sibling for sibling in known]
            raise UnknownSettingError(_first_leaf(f"{prefix}{name}", value), siblings)
    for name, field in known.items():
        if name not in tree and field.default is field.default_factory is MISSING:
            raise ChituError(f"{prefix}{name} is missing")
    return section(**{name: _value(tree[name], known[name].type, prefix + name) for name in tree})


def _value(value: Any, kind: Any, key: str) -> Any:
    if isinstance(kind, type) and is_dataclass(kind):
        return convert(value, kind, key)
    for option in (kind, *get_args(kind)):
        if get_origin(option) is tuple and isinstance(value, list | tuple):
            item_kind = get_args(option)[0]
            return tuple(_value(item, item_kind, f"{key}[{i}]") for i, item in enumerate(value))
    for reading in _readings(value):
        if not isinstance(reading, float) or math.isfinite(reading):
            with suppress(msgspec.ValidationError):
                return msgspec.convert(reading, kind)
    raise _invalid(key, kind, value)


def _readings(value: Any) -> list[Any]:
    """What a value may mean. The first reading that suits the setting's type is taken."""
    if value is None:
        return [None, (), {}]
    if value in ("", "null"):
        return [None, value, {}]
    return [value, _guess(value)] if isinstance(value, str) else [_guess(value), value]


def _guess(value: Any) -> Any:
    """Reads text as a number, a truth value or null wherever it looks like one."""
    if isinstance(value, dict):
        return {name: _guess(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_guess(item) for item in value]
    if not isinstance(value, str):
        return value
    for number in (int, float):
        with suppress(ValueError):
            return number(value)
    return _WORDS.get(value.lower(), value)


def _first_leaf(key: str, value: Any) -> str:
    """A whole key makes for a better suggestion than its misspelt section alone."""
    while isinstance(value, dict) and value:
        name, value = next(iter(value.items()))
        key = f"{key}.{name}"
    return key


def _invalid(key: str, kind: Any, value: Any) -> ChituError:
    given = "" if key.startswith("serve.api_keys") else f", not {value!r}"  # keys stay out of logs
    return ChituError(f"{key} must be {_describe(inspect.type_info(kind))}{given}")


def _describe(kind: inspect.Type) -> str:
    match kind:
        case inspect.UnionType():
            return " or ".join(map(_describe, kind.types))
        case inspect.LiteralType():
            return " or ".join(map(str, kind.values))
        case inspect.IntType() | inspect.FloatType():
            noun = "an integer" if isinstance(kind, inspect.IntType) else "a number"
            bounds = {">": kind.gt, ">=": kind.ge, "<=": kind.le}
            limits = [f"{sign} {bound}" for sign, bound in bounds.items() if bound is not None]
            return f"{noun} {' and '.join(limits)}".strip()
        case inspect.VarTupleType():
            return f"a list in brackets, each item {_describe(kind.item_type)}"
        case inspect.DataclassType():
            return f"a mapping of {', '.join(field.name for field in kind.fields)}"
        case inspect.DictType():
            return "a mapping"
        case inspect.BoolType():
            return "true or false"
        case inspect.NoneType():
            return "null"
        case _:
            return "text"
