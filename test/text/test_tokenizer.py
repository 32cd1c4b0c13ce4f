import json
import shutil

import pytest
import tokenizers

from chitu.errors import ChituError
from chitu.text.conversation import Conversation, Message
from chitu.text.tokenizer import Tokenizer

HI = Conversation(messages=[Message(role="user", content="Hi")])


@pytest.fixture
def folder(tmp_path, sentencepiece_backend):
    sentencepiece_backend.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def load(folder, **settings):
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return Tokenizer.load(folder)


def test_smollm_is_read_whole(smollm):
    assert (smollm.size, smollm.bos, smollm.eos) == (49152, 1, 2)
    assert len(smollm.encode(smollm.render(HI), add_special_tokens=False)) == 31


def test_every_token_has_the_bytes_that_the_library_decodes(smollm, smollm_folder):
    backend = tokenizers.Tokenizer.from_file(str(smollm_folder / "tokenizer.json"))
    texts = backend.decode_batch([[t] for t in range(smollm.size)], skip_special_tokens=False)
    assert [smollm.token_bytes(t).decode(errors="replace") for t in range(smollm.size)] == texts


def test_labels_tell_parts_of_characters_apart(smollm):
    assert [smollm.label(t) for t in (180, 139, 2)] == [r"bytes:\xe9", r"bytes:\xbe", "<|im_end|>"]


def test_an_id_that_pads_the_embedding_has_no_text(smollm):
    assert smollm.token_bytes(smollm.size + 5) == b""


@pytest.mark.parametrize("text", ["a", "<s>a"])
def test_a_prompt_gets_one_bos(sentencepiece, text):
    assert sentencepiece.encode(text, add_special_tokens=True).count(1) == 1


def test_a_second_bos_that_the_caller_wrote_is_kept(sentencepiece):
    assert sentencepiece.encode("<s><s>", add_special_tokens=False) == [1, 1]
    assert sentencepiece.encode("<s><s>", add_special_tokens=True) == [1, 1]


def test_truncation_left_in_the_file_is_switched_off(folder):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.enable_truncation(4)
    backend.save(str(folder / "tokenizer.json"))
    assert len(load(folder).encode("a b " * 10, add_special_tokens=False)) > 20


def test_tokens_listed_only_in_the_config_are_added(folder, sentencepiece):
    added = {str(sentencepiece.size): {"content": "<new>", "special": True, "normalized": False}}
    tokenizer = load(folder, added_tokens_decoder=added)
    assert tokenizer.encode("<new>", add_special_tokens=False) == [sentencepiece.size]
    assert sentencepiece.size in tokenizer.special


def test_a_template_sees_named_tokens_in_either_form(folder):
    tokenizer = load(
        folder,
        bos_token={"content": "<s>"},
        eos_token="</s>",
        add_bos_token=True,
        chat_template=[
            {"name": "tool_use", "template": "wrong"},
            {"name": "default", "template": "{{ bos_token }}{{ eos_token }}"},
        ],
    )
    assert tokenizer.render(HI) == "<s></s>"


def test_a_template_file_wins_and_may_come_from_windows(folder):
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbf{% if true %}\r\na\r\nb{% endif %}")
    assert load(folder, chat_template="wrong").render(HI) == "a\nb"


def test_a_model_without_a_template_refuses_chat(sentencepiece):
    with pytest.raises(ChituError, match="no chat template"):
        sentencepiece.render(HI)


def test_a_missing_or_broken_file_is_named(folder):
    (folder / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ChituError, match=r"tokenizer\.json is not a tokenizer"):
        load(folder)
    shutil.move(folder / "tokenizer.json", folder / "other")
    with pytest.raises(ChituError, match=r"models\.tokenizer_path"):
        load(folder)
