"""The ways in which a request fails."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self, TypeVar

import msgspec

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
    """Agents and their libraries know it by its first words, and then shorten their history."""

    def __init__(self, limit: int, reason: str, needed: int, detail: str) -> None:
        self.limit, self.needed = limit, needed
        super().__init__(
            f"This model's maximum context length is {limit} tokens ({reason}). However, {detail}."
        )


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
    # pandas and spreadsheets write 1 as 1.0. Only msgspec's lax mode takes a whole float.
    try:
        return msgspec.convert(fields, kind, str_keys=True, strict=False)
    except msgspec.ValidationError as error:
        raise RequestError.from_validation(error) from None
