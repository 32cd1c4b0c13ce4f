"""What the front refuses, in which words, and who waits for whom."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from chitu.errors import ChituError
from chitu.protocol.matcher import TOO_COMPLEX
from chitu.text.conversation import StructuredOutputsParams as Structure
from chitu.text.formats import ReplyLayout
from chitu.text.grammar import QUICK_SECONDS, GrammarBuilder, GrammarChecker


@pytest.fixture(scope="module")
def grammars(smollm):
    grammars = GrammarBuilder(smollm, [2])
    yield grammars
    grammars.close()


@pytest.mark.parametrize(
    "structure",
    [
        Structure(json={"type": "integer", "multipleOf": 99991, "minimum": 1}),
        Structure(grammar="\n" * 500_000),
    ],
    ids=["to compile", "to convert"],
)
def test_too_complex_is_said_in_plain_words(grammars, monkeypatch, structure):
    monkeypatch.setattr("chitu.text.grammar.SLOW_SECONDS", 0.4)
    with pytest.raises(ChituError) as refusal:
        grammars.compose(ReplyLayout(), structure)
    assert str(refusal.value) == f"It can't be enforced: {TOO_COMPLEX}"
    assert grammars.compose(ReplyLayout(), Structure(grammar='root ::= "a"'))


def test_the_worker_imports_little():
    code = "import sys, chitu.text.grammar_worker; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"asyncio", "jinja2", "tokenizers", "torch"}.intersection(imported)


def test_quick_and_known_grammars_pass_a_slow_one(smollm, monkeypatch):
    checker, slow_tries = GrammarChecker(smollm, [2]), []
    known, slow = (f"start: /{letter}/" + " " * 100_000 for letter in "ab")
    began, may_finish, ask = threading.Event(), threading.Event(), checker._query

    def ask_slowly(job, grammar, seconds):
        if seconds > QUICK_SECONDS:
            slow_tries.append(grammar)
            began.set()
            assert may_finish.wait(60)
        return ask(job, grammar, seconds)

    assert checker.error(known) == ""
    monkeypatch.setattr(checker, "_query", ask_slowly)
    with ThreadPoolExecutor() as pool:
        results = [pool.submit(checker.error, slow) for _ in range(3)]
        assert began.wait(60)
        assert checker.error("start: /c/") == checker.error(known) == ""
        may_finish.set()
    checker.close()
    assert [each.result() for each in results] == [""] * 3 and slow_tries == [slow]
