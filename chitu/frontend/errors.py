"""The ways in which a request fails."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Self, TypeVar

import msgspec
from msgspec import inspect

from chitu.errors import ChituError

T = TypeVar("T")

_FLOAT_FOR_INT = re.compile(r"Expected `[^`]*\bint\b[^`]*`, got `float`")


class RequestError(ChituError, ValueError):
    """The request is at fault. `param` names the field, where there is one."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.param = param

    @classmethod
    def from_validation(cls, error: msgspec.ValidationError) -> Self:
        if located := re.fullmatch(r"(.*) - at (?:`key` in )?`\$\.(.*)`", str(error), re.DOTALL):
            return cls(located[1], located[2])
        return cls(str(error))


class ContextLengthError(RequestError):
    """Agents and their libraries know it by its first and last words, and shorten the history."""

    def __init__(self, limit: int, reason: str, needed: int, detail: str) -> None:
        self.limit, self.needed = limit, needed
        super().__init__(
            f"This model's maximum context length is {limit} tokens ({reason}). However, {detail} "
            "(context_length_exceeded)."
        )


class UnknownModelError(RequestError):
    """No model or adapter has the name that the request gives."""


class EngineError(ChituError):
    """The engine could not finish a request that it had taken."""


class UnavailableError(EngineError):
    """The engine takes no requests: it is loading, or it has stopped."""


class OverloadedError(EngineError):
    """The queue is full. The same request may be taken later."""


@contextmanager
def naming_prompt(index: int, count: int) -> Iterator[None]:
    """Says which of several prompts is at fault. That comes last, as clients go by first words."""
    try:
        yield
    except RequestError as error:
        if count > 1:
            error.args = (f"{error} (the prompt at index {index})",)
        raise


def checked(fields: object, kind: type[T]) -> T:
    """Plain data as a `kind`, with every type and bound checked."""
    try:
        return msgspec.convert(fields, kind, str_keys=True)
    except msgspec.ValidationError as error:
        if not _FLOAT_FOR_INT.match(str(error)):
            raise RequestError.from_validation(error) from None
    try:  # pandas and spreadsheets write 1 as 1.0
        return msgspec.convert(_whole(fields, inspect.type_info(kind)), kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise RequestError.from_validation(error) from None


def _whole(value: object, kind: inspect.Type) -> object:
    """With integers for whole floats, only where one is expected: a schema keeps its 1.0."""
    match kind, value:
        case inspect.IntType(), float(number) if number.is_integer() and abs(number) <= 2**53:
            return int(number)
        case inspect.UnionType(types=kinds), _:
            return reduce(_whole, kinds, value)
        case inspect.CollectionType(item_type=item), list(items) | tuple(items):
            return [_whole(each, item) for each in items]
        case inspect.TupleType(item_types=kinds), list(items) if len(items) == len(kinds):
            return list(map(_whole, items, kinds))
        case inspect.StructType(fields=members), dict(given):
            named = ((m.encode_name, m.type) for m in members if m.encode_name in given)
            return given | {name: _whole(given[name], member) for name, member in named}
    return value
