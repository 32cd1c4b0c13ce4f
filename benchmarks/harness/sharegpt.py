"""Reads conversations in ShareGPT's format: a JSON list of them, or one on each line."""

import json
import random
from pathlib import Path
from typing import NamedTuple

import msgspec

from chitu.config.sources import read_text
from chitu.errors import ChituError
from chitu.utils.paths import expand_home

FORM = '{"conversations": [{"from": "human", "value": "…"}, {"from": "gpt", "value": "…"}]}'
USER, MODEL = ("human", "user"), ("gpt", "assistant", "chatgpt", "bing", "bard")


class Dialogue(NamedTuple):
    turns: list[str]  # from the user's first on
    reply: str  # to that first one

    @property
    def question(self) -> str:
        return self.turns[0]


class _Turn(msgspec.Struct, gc=False):
    speaker: str = msgspec.field(name="from")
    value: str | None


class _Record(msgspec.Struct, gc=False):
    conversations: list[_Turn]


def read_dialogues(name: str, seed: int) -> list[Dialogue]:
    """Those in which a user is answered, shuffled."""
    path, dialogues = expand_home(name), []
    for number, record in enumerate(_records(path), 1):
        try:
            turns = msgspec.convert(record, _Record).conversations
        except msgspec.ValidationError as error:
            raise ChituError(f"{path}, conversation {number}: {error}; it takes {FORM}") from None
        if dialogue := _dialogue(turns):
            dialogues.append(dialogue)
    if not dialogues:
        raise ChituError(f"{path} has no conversation with a question and a reply, as in {FORM}")
    random.Random(seed).shuffle(dialogues)
    return dialogues


def _records(path: Path) -> list[object]:
    text, decoder, end = read_text(path), json.JSONDecoder(), 0
    records: list[object] = []
    while (start := _skip_spaces(text, end)) < len(text):
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise ChituError(f"{path} is not valid JSON: {error}") from None
        records += value if isinstance(value, list) else [value]
    return records


def _skip_spaces(text: str, at: int) -> int:
    while text[at : at + 1].isspace():
        at += 1
    return at


def _dialogue(turns: list[_Turn]) -> Dialogue | None:
    # Scraped text has halves of surrogate pairs, which no tokenizer takes.
    said = [
        (turn.speaker.lower(), turn.value.encode(errors="replace").decode())
        for turn in turns
        if turn.value and not turn.value.isspace()
    ]
    for index, (speaker, _) in enumerate(said[:-1]):
        if speaker in USER and said[index + 1][0] in MODEL:
            return Dialogue([text for _, text in said[index:]], said[index + 1][1])
    return None
