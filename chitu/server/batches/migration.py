"""Format 1 took UTF-16, and bytes that are not UTF-8. Its unfinished batches must still finish."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from chitu.server.batches.input_file import MAX_LINES
from chitu.server.batches.journal import Journal
from chitu.server.batches.lines import Line
from chitu.server.batches.shelf import write_atomically

_STRAY = re.compile("[\udc80-\udcff]")  # what surrogateescape makes of a stray byte
_SUBSTITUTE = "\x1a"  # valid nowhere in JSON, so its line stays unreadable


def migrate_input(path: Path, journal: Journal) -> None:
    """Rewrites a job's copy of its input as UTF-8, once. Every line keeps its number."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))  # as format 1 read it
    stray = False
    if encoding.startswith("utf-8"):
        number = 1
        for piece in _pieces(path, encoding):
            if _STRAY.search(piece):
                stray = True
                if number not in journal and journal.failed < MAX_LINES:
                    journal.add(Line(number).unanswered("invalid_line", "It is not UTF-8."))
            number += piece.endswith("\n")
        if not stray:
            return
        journal.sync()  # first, since the new input no longer tells what was wrong
    pieces = chain("\ufeff", _pieces(path, encoding))  # so that it is never taken for UTF-16 again
    write_atomically(path, (_STRAY.sub(_SUBSTITUTE, piece).encode() for piece in pieces))


def _pieces(path: Path, encoding: str) -> Iterator[str]:
    """Lines, or parts of long ones."""
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    with path.open(encoding=encoding, errors=errors) as file:
        while piece := file.readline(2**16):
            yield piece
