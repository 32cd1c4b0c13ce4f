"""The passages that DeepSeek's models were trained on, read from their encoder as data."""

import ast
from contextlib import suppress
from pathlib import Path
from string import Formatter
from typing import Self

from msgspec import Struct

from chitu.errors import ChituError

_SCHEMAS = "tool_schemas"


class Wording(Struct, frozen=True, kw_only=True):
    around_schemas: list[str]  # the tool instructions, cut where the schemas go
    efforts: dict[str | None, str]  # what a prompt begins with, by reasoning effort
    strings: list[str]  # all of its constants, among which are its markers

    @classmethod
    def read(cls, file: Path, instructions: str) -> Self:
        """`instructions` names the constant that holds them."""
        constants = _constants(file)
        strings = {name: value for name, value in constants.items() if isinstance(value, str)}
        if instructions not in strings:
            raise ChituError(f"it has no string named {instructions}")
        tables = [_table(value) for value in constants.values()]
        # Early revisions have a passage for one effort, and later ones a table.
        efforts: dict[str | None, str] = {"max": strings.get("REASONING_EFFORT_MAX", "")}
        efforts |= _table(constants.get("REASONING_EFFORT_PROMPTS")).items()
        efforts[None] = efforts.get(strings.get("DEFAULT_REASONING_EFFORT"), "")
        return cls(
            around_schemas=_filled(instructions, strings),
            efforts=efforts,
            strings=[*strings.values(), *(text for table in tables for text in table.values())],
        )


def _constants(file: Path) -> dict[str, object]:
    """The literals that a module assigns to names at its top level."""
    try:
        module = ast.parse(file.read_bytes())
    except OSError as error:
        raise ChituError(f"it can't be read: {error.strerror}") from None
    except (SyntaxError, ValueError, RecursionError) as error:
        raise ChituError(f"it is not Python: {error}") from None
    constants: dict[str, object] = {}
    for statement in module.body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                constants.pop(name, None)  # what is computed from a literal is not that literal
                with suppress(ValueError, TypeError):
                    constants[name] = value and ast.literal_eval(value)
    return constants


def _table(value: object) -> dict[str, str]:
    items = value.items() if isinstance(value, dict) else ()
    return {key: text for key, text in items if isinstance(text, str)}


def _filled(name: str, strings: dict[str, str]) -> list[str]:
    """Only plain fields are filled in: `str.format` would also follow attributes."""
    try:
        fields = list(Formatter().parse(strings[name]))
    except ValueError as error:
        raise ChituError(f"its {name} is not a format string: {error}") from None
    pieces = [""]
    for literal, field, spec, conversion in fields:
        if spec or conversion or field not in (None, _SCHEMAS, *strings):
            raise ChituError(f"its {name} has the unknown field {field!r}")
        pieces[-1] += literal
        if field == _SCHEMAS:
            pieces.append("")
        elif field:
            pieces[-1] += strings[field]
    if len(pieces) == 1:
        raise ChituError(f"its {name} has no place for {_SCHEMAS}")
    return pieces
