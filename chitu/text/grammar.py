"""One llguidance grammar for a whole reply: any reasoning, then structured text or tool calls."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import msgspec

from chitu.errors import ChituError
from chitu.text.call_grammar import after_trigger, as_enforced, names_only
from chitu.text.conversation import Tool, Toolbox
from chitu.text.formats import Layout
from chitu.text.grammar_check import GrammarChecker
from chitu.text.lark import Lark
from chitu.text.relaxing import relaxed
from chitu.text.schema_rewriting import rewritten
from chitu.text.structured import StructuredOutputsParams
from chitu.text.tokenizer import Tokenizer

_MAX_CHARACTERS = 2**20


class Grammars:
    """Makes grammars that the engine can trust, or raises ChituError. Threads may share it."""

    def __init__(self, tokenizer: Tokenizer, eos: Sequence[int]) -> None:
        self._checker = GrammarChecker(tokenizer, eos)

    def compose(
        self, layout: Layout, structure: StructuredOutputsParams | None, salt: str = ""
    ) -> str:
        """Grammars are cached by their text, salt included, or timing would show who shares one."""
        checked = partial(self._checked, salt)
        if structure and structure.grammar is not None:
            source, fault = self._checker.as_lark(_bounded(structure.grammar))
            _refuse_for(fault)
            structure = StructuredOutputsParams(grammar=source)
        toolbox = layout.toolbox
        offered = (toolbox.required or toolbox.allowed or toolbox.tools) if layout.calls else ()
        with _reading():
            tools = [as_enforced(tool) for tool in offered]
            structure = structure and _as_enforced(structure)
        try:
            return checked(layout, structure, tools)
        except ChituError:
            if all(tool.strict for tool in tools):
                raise
        # If even this fails, the fault is in something that may not be relaxed.
        loosest = [tool if tool.strict else names_only(tool) for tool in tools]
        grammar = checked(layout, structure, loosest)
        calls = Layout(calls=layout.calls, toolbox=Toolbox(required=tuple(tools)))
        with suppress(ChituError):
            tools = relaxed(tools, lambda some: checked(calls, None, some))
            grammar = checked(layout, structure, tools)
        return grammar

    def close(self) -> None:
        self._checker.close()

    def _checked(
        self,
        salt: str,
        layout: Layout,
        structure: StructuredOutputsParams | None,
        tools: Sequence[Tool],
    ) -> str:
        lark = Lark(self._special)
        with _reading():
            reasoning = _reasoning(lark, layout)
            grammar = lark.finish(f"{reasoning} {_answer(lark, layout, structure, tools)}", salt)
        _refuse_for(self._checker.fault(_bounded(grammar)))
        return grammar

    @cached_property
    def _special(self) -> dict[str, int]:
        return self._checker.special_tokens()


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ChituError(f"The schema can't be read: {error}") from None


def _as_enforced(structure: StructuredOutputsParams) -> StructuredOutputsParams:
    if (schema := structure.json) is None:
        return structure
    if isinstance(schema, str):
        schema = msgspec.json.decode(schema, type=dict[str, Any])
    return StructuredOutputsParams(json=rewritten(schema, exact=True, close=structure.strict))


def _reasoning(lark: Lark, layout: Layout) -> str:
    if not (form := layout.reasoning):
        return ""
    opening = f'"\\n"? {lark.markup(form.open)}'
    # The parser reads text, so the grammar must also keep a tag from being spelled out.
    rest = lark.closed(lark.without(layout.reasoning_ends), form.close) + " /\\n{0,2}/"
    return f"({opening})? {rest}" if layout.reasoning_open else f"({opening} {rest})?"


def _answer(
    lark: Lark, layout: Layout, structure: StructuredOutputsParams | None, tools: Sequence[Tool]
) -> str:
    toolbox = layout.toolbox
    if not (form := layout.calls):
        assert structure
        return _structured(lark, structure)
    calls = after_trigger(lark, form, tools, parallel=toolbox.parallel)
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
    return lark.json(structure.json if isinstance(structure.json, dict) else {"type": "object"})


def _bounded(grammar: str) -> str:
    if len(grammar) > _MAX_CHARACTERS:
        raise ChituError(f"The grammar is over {_MAX_CHARACTERS} characters.")
    return grammar


def _refuse_for(fault: str) -> None:
    if fault:
        raise ChituError(f"It can't be enforced: {fault}")
