import json
import re

import pytest

from chitu.errors import ChituError
from harness.sharegpt import Dialogue, read_dialogues


def talk(*turns):
    return {"id": "x", "conversations": [{"from": who, "value": text} for who, text in turns]}


RECORDS = [
    talk(("system", "Be brief."), ("human", "Café?"), ("gpt", "Oui."), ("human", "Merci.")),
    talk(("gpt", "…as I said."), ("user", "Why \ud83d"), ("assistant", "Because.")),
    talk(("human", "Is anyone there?")),
    talk(("human", " "), ("gpt", "Pardon?")),
    talk(),
]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (json.dumps(RECORDS), "utf-8"),
        (json.dumps(RECORDS, indent=2), "utf-8-sig"),
        ("\r\n\r\n".join(map(json.dumps, RECORDS)), "utf-8"),
    ],
    ids=["list", "bom", "lines"],
)
def test_a_dialogue_begins_at_the_first_question_that_is_answered(tmp_path, text, encoding):
    (tmp_path / "chats").write_text(text, encoding)
    assert sorted(read_dialogues(str(tmp_path / "chats"), seed=0)) == [
        Dialogue(["Café?", "Oui.", "Merci."], "Oui."),
        Dialogue(["Why ?", "Because."], "Because."),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "has no conversation"),
        (b'[{"conversations": []}', "not valid JSON"),
        (b'{"conversations": []}\n{"messages": []}', "conversation 2: Object missing"),
        (b'[{"conversations": [{"from": "human", "value": 5}]}]', "$.conversations[0].value"),
        ('["Café au lait"]'.encode("cp1252"), "not UTF-8"),
        (json.dumps(RECORDS).encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, content, message):
    if content is not None:
        (tmp_path / "chats").write_bytes(content)
    with pytest.raises(ChituError, match=re.escape(message)):
        read_dialogues(str(tmp_path / "chats"), seed=0)
