import json
import shutil

import pytest
import tokenizers

from chitu.config.schema import ModelConfig
from chitu.errors import ChituError
from chitu.frontend.admission import Metadata
from chitu.text.conversation import Conversation, Message
from chitu.text.tokenizer import Detokenizer

HI = Conversation(messages=[Message(role="user", content="Hi")])


@pytest.fixture
def folder(tmp_path, sentencepiece_backend):
    sentencepiece_backend.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def metadata(folder, model=None, **settings):
    (folder / "config.json").write_text('{"vocab_size": 300}')
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return Metadata.load(ModelConfig(ckpt_dir=str(folder), **model or {}))


def load(folder, model=None, **settings):
    return metadata(folder, model, **settings).tokenizer


def render(folder, model=None, **settings):
    return metadata(folder, model, **settings).chat.render(HI)


@pytest.mark.parametrize("mode", ["auto", "slow"])
def test_smollm_is_read_whole(smollm_folder, mode):
    loaded = Metadata.load(ModelConfig(ckpt_dir=str(smollm_folder), tokenizer_mode=mode))
    smollm = loaded.tokenizer
    assert (smollm.size, smollm.bos, smollm.eos) == (49152, 1, 2)
    assert len(smollm.encode(loaded.chat.render(HI), add_special_tokens=False)) == 31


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
    prompt = render(
        folder,
        bos_token={"content": "<s>"},
        eos_token="</s>",
        add_bos_token=True,
        chat_template=[
            {"name": "tool_use", "template": "wrong"},
            {"name": "default", "template": "{{ bos_token }}{{ eos_token }}"},
        ],
    )
    assert prompt == "<s></s>"


def test_a_template_file_wins_and_may_come_from_windows(folder):
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbf{% if true %}\r\na\r\nb{% endif %}")
    assert render(folder, chat_template="wrong") == "a\nb"


def test_a_model_without_a_template_refuses_chat(folder):
    with pytest.raises(ChituError, match="no chat template"):
        render(folder)


def test_a_missing_or_broken_file_is_named(folder):
    (folder / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ChituError, match=r"tokenizer\.json is not a tokenizer"):
        load(folder)
    shutil.move(folder / "tokenizer.json", folder / "other")
    with pytest.raises(ChituError, match=r"models\.tokenizer_path"):
        load(folder)


def test_a_setting_replaces_the_template(folder):
    chatml = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert render(folder, {"chat_template": "chatml"}, chat_template="wrong") == chatml
    (folder / "mine").write_bytes(b"\xef\xbb\xbfa\r\nb\r\n")
    assert render(folder, {"chat_template": str(folder / "mine")}, chat_template="wrong") == "a\nb"
    with pytest.raises(ChituError, match=r"models\.chat_template.*chatml"):
        render(folder, {"chat_template": "chatmll"})


@pytest.mark.parametrize("setting", ["tool_call_parser", "reasoning_parser"])
def test_an_unknown_parser_is_refused_with_the_known_ones(folder, setting):
    with pytest.raises(ChituError, match=rf"models\.{setting} is 'oracle'.*auto, none.*glm45"):
        load(folder, {setting: "oracle"})


BYTES_TOKENIZER = """
from transformers import PreTrainedTokenizer

class Bytes(PreTrainedTokenizer):
    vocab_size = 256

    def get_vocab(self):
        return {f"<0x{byte:02X}>": byte for byte in range(256)} | self.added_tokens_encoder

    def _tokenize(self, text):
        return [f"<0x{byte:02X}>" for byte in text.encode()]

    def _convert_token_to_id(self, token):
        return int(token[3:5], 16)

    def convert_tokens_to_string(self, tokens):
        data = (bytes.fromhex(t[3:5]) if t.startswith("<0x") else t.encode() for t in tokens)
        return b"".join(data).decode(errors="replace")
"""


def test_a_checkpoints_own_code_runs_only_by_the_switch(tmp_path):
    ran = tmp_path / "ran"
    (tmp_path / "own_bytes.py").write_text(f"open({str(ran)!r}, 'w').close()\n{BYTES_TOKENIZER}")
    settings = {"auto_map": {"AutoTokenizer": ["own_bytes.Bytes", None]}, "eos_token": "<end>"}
    with pytest.raises(ChituError, match=r"models\.trust_remote_code=true"):
        load(tmp_path, {"tokenizer_mode": "slow"}, **settings)
    with pytest.raises(ChituError, match=r"no tokenizer\.json"):
        load(tmp_path, **settings)
    assert not ran.exists()

    tokenizer = load(tmp_path, {"trust_remote_code": True}, **settings)
    tokens = tokenizer.encode("a龜<end>", add_special_tokens=False)
    assert tokens == [*"a龜".encode(), tokenizer.eos] and tokenizer.special == {tokenizer.eos}
    assert list(map(Detokenizer(tokenizer).feed, tokens)) == ["a", "", "", "龜", "<end>"]


def test_a_tokenizer_in_python_keeps_text_as_text(tmp_path):
    (tmp_path / "own_bytes.py").write_text(BYTES_TOKENIZER)
    added = {
        "256": {"content": "<end>", "special": True, "lstrip": True, "rstrip": True},
        "257": {"content": "---", "special": False},
    }
    chat = metadata(
        tmp_path,
        {"trust_remote_code": True},
        auto_map={"AutoTokenizer": ["own_bytes.Bytes", None]},
        added_tokens_decoder=added,
        chat_template="{{ messages[0].content }} <end> b",
    ).chat
    said = Conversation(messages=[Message(role="user", content="a <end> ---龜")])
    tokens = chat.encode(chat.render_escaped(said), add_special_tokens=False)
    assert tokens == [*b"a <end> ", 257, *"龜".encode(), 256, *b"b"]
