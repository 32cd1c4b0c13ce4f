"""One llguidance grammar for a whole reply: any reasoning, then structured text or tool calls."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import msgspec

from chitu.errors import ChituError
from chitu.text.call_grammar import after_trigger
from chitu.text.formats import Layout
from chitu.text.grammar_check import GrammarChecker
from chitu.text.lark import Lark
from chitu.text.structured import StructuredOutputsParams
from chitu.text.tokenizer import Tokenizer

_MAX_CHARACTERS = 2**20


class Grammars:
    """Makes grammars that the engine can trust, or raises ChituError. Threads may share it."""

    def __init__(self, tokenizer: Tokenizer, eos: Sequence[int]) -> None:
        self._checker = GrammarChecker(tokenizer, eos)

    def compose(self, layout: Layout, structure: StructuredOutputsParams | None) -> str:
        if structure and structure.grammar is not None:
            source, fault = self._checker.as_lark(_bounded(structure.grammar))
            _refuse_for(fault)
            structure = StructuredOutputsParams(grammar=source)
        lark = Lark(self._special)
        try:
            grammar = lark.finish(f"{_reasoning(lark, layout)} {_answer(lark, layout, structure)}")
        except (ValueError, TypeError, RecursionError) as error:
            raise ChituError(f"The schema can't be read: {error}") from None
        _refuse_for(self._checker.fault(_bounded(grammar)))
        return grammar

    def close(self) -> None:
        self._checker.close()

    @cached_property
    def _special(self) -> dict[str, int]:
        return self._checker.special_tokens()


def _reasoning(lark: Lark, layout: Layout) -> str:
    if not (form := layout.reasoning):
        return ""
    opening = f'"\\n"? {lark.markup(form.open)}'
    # The parser reads text, so the grammar must also keep a tag from being spelled out.
    rest = lark.closed(lark.without(layout.reasoning_ends), form.close) + " /\\n{0,2}/"
    return f"({opening})? {rest}" if layout.reasoning_open else f"({opening} {rest})?"


def _answer(lark: Lark, layout: Layout, structure: StructuredOutputsParams | None) -> str:
    toolbox = layout.toolbox
    if not (form := layout.calls):
        assert structure
        return _structured(lark, structure)
    calls = after_trigger(
        lark, form, toolbox.required or toolbox.allowed or toolbox.tools, parallel=toolbox.parallel
    )
    if toolbox.required:
        return f"{lark.markup(form.trigger)} {calls}"
    if structure:
        called = (f"{lark.markup(each)} {calls}" for each in form.triggers)
        return lark.rule(_structured(lark, structure), *called)
    text = lark.without(form.triggers)
    return lark.rule(text, *(f"{lark.closed(text, each)} {calls}" for each in form.triggers))


def _structured(lark: Lark, structure: StructuredOutputsParams) -> str:
    if structure.regex is not None:
        return lark.matching(structure.regex)
    if structure.choice is not None:
        return lark.choice(structure.choice)
    if structure.grammar is not None:
        return lark.embed(structure.grammar)
    if isinstance(structure.json, str):
        return lark.json(msgspec.json.decode(structure.json, type=dict[str, Any]))
    return lark.json({"type": "object"} if structure.json is None else structure.json)


def _bounded(grammar: str) -> str:
    if len(grammar) > _MAX_CHARACTERS:
        raise ChituError(f"The grammar is over {_MAX_CHARACTERS} characters.")
    return grammar


def _refuse_for(fault: str) -> None:
    if fault:
        raise ChituError(f"It can't be enforced: {fault}")
