"""A batch's input as lines of text, and what makes a whole file unfit."""

import re
from collections.abc import Iterator
from pathlib import Path

from chitu.server.batches.records import Problem

MAX_LINES = 50_000

_PIECE = 2**16  # characters
_ARRAY = re.compile(r"\[\s*(\{|\]?$)")
_SAVE_AS_UTF8 = "Save it as UTF-8."
_ONE_ON_EACH_LINE = "A batch takes JSON Lines, with one whole request on each line."


class UnfitFileError(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.problem = Problem(code, message)


def count_requests(path: Path, max_bytes: int, most: int = MAX_LINES) -> int:
    """Raises UnfitFileError unless the lines are worth reading one by one."""
    total = 0
    for total, (_, text, _) in enumerate(numbered_texts(path, max_bytes), start=1):
        if total == 1:
            _check_start(text)
        if total > most:
            message = f"The file has more than {most:,} requests. Split it."
            raise UnfitFileError("too_many_tasks", message)
    if not total:
        raise UnfitFileError("empty_file", "The file has no requests.")
    return total


def numbered_texts(path: Path, max_bytes: int) -> Iterator[tuple[int, str, bool]]:
    """All but blank lines, however they end, and whether each is too long. Those come cut short."""
    number = 1
    with path.open(encoding="utf-8-sig") as file:
        try:
            while text := file.readline(max_bytes + 1):
                is_too_long = len(text.removesuffix("\n").encode()) > max_bytes
                if is_too_long:
                    text, rest = text[:_PIECE], text[-1]
                    while rest and not rest.endswith("\n"):
                        rest = file.readline(_PIECE)
                text = text.lstrip("\ufeff").strip()  # joined files have a BOM in the middle
                if text or is_too_long:
                    yield number, text, is_too_long
                number += 1
        except UnicodeDecodeError as error:  # it comes from a block that was read ahead
            number += len(error.object[: error.start + 1].splitlines()) - 1
            message = f"The file is not UTF-8: line {number} has the byte "
            message += f"{error.object[error.start]:#x}. {_SAVE_AS_UTF8}"
            raise UnfitFileError("invalid_encoding", message) from None


def _check_start(text: str) -> None:
    if "\0" in text[:2]:  # zeros are valid UTF-8, so decoding lets them through
        message = (
            f"The file is not UTF-8: it starts with zero bytes, as UTF-16 does. {_SAVE_AS_UTF8}"
        )
        raise UnfitFileError("invalid_encoding", message)
    if _ARRAY.match(text):
        fix = "Convert it with `jq -c '.[]'`, or write it with `lines=True` in pandas."
        message = f"The file is a JSON array. {_ONE_ON_EACH_LINE} {fix}"
        raise UnfitFileError("invalid_json_line", message)
    if text == "{":
        fix = "Convert it with `jq -c .`, or write it with no indent."
        message = (
            f"The file's first request is spread over several lines. {_ONE_ON_EACH_LINE} {fix}"
        )
        raise UnfitFileError("invalid_json_line", message)
