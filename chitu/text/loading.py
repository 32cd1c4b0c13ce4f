"""Finds a model's tokenizer and chat template or encoder, by its settings and its files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from chitu.checkpoint import open_checkpoint
from chitu.checkpoint.vocabularies import is_kimi
from chitu.config.schema import ModelConfig
from chitu.config.sources import is_gguf, read_text
from chitu.errors import ChituError
from chitu.text.deepseek import ENCODER_SPECS, BuiltInEncoder, CheckpointEncoder, EncoderStrings
from chitu.text.tokenizer import FastTokenizer, NoTokenizer, SlowTokenizer, Tokenizer
from chitu.utils.paths import expand_home

Encoder = BuiltInEncoder | CheckpointEncoder

_BUILT_IN_TEMPLATES = Path(__file__).with_name("templates")


def load_tokenizer(model: ModelConfig) -> Tokenizer:
    if model.tokenizer_mode == "none":
        return NoTokenizer(open_checkpoint(model.location).config()["vocab_size"])
    location = model.tokenizer_path or model.location
    checkpoint = open_checkpoint(location)
    settings = checkpoint.tokenizer_config()
    has_code = "auto_map" in settings and not is_kimi(settings)  # grammars need Kimi's converted
    if model.tokenizer_mode == "slow" and is_gguf(location):
        raise ChituError("a GGUF file has no slow tokenizer: set models.tokenizer_path as well")
    if model.tokenizer_mode == "slow" or (model.trust_remote_code and has_code):
        return _through_transformers(location, trust_remote_code=model.trust_remote_code)
    return FastTokenizer(
        checkpoint.tokenizer(), checkpoint.implied_tokens() | _named_tokens(settings)
    )


def byte_tokenizer() -> Tokenizer:
    """A token for each byte, and then the two markers of the chatml template."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {letter: token for token, letter in enumerate(letters)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return FastTokenizer(backend, {"eos_token": "<|im_end|>"})


def load_template(model: ModelConfig) -> str | None:
    """The chat template's source."""
    if model.chat_template:
        return _chosen_template(model.chat_template)
    if model.tokenizer_mode == "none":
        return None
    return open_checkpoint(model.tokenizer_path or model.location).chat_template()


def load_encoder(model: ModelConfig) -> Encoder | None:
    """What writes the prompts of a model that ships Python in place of a template."""
    if model.tokenizer_mode == "none":
        return None
    checkpoint = open_checkpoint(model.location)
    model_type = checkpoint.config().get("model_type") if checkpoint.has_config() else None
    if not (spec := ENCODER_SPECS.get(model.type or "") or ENCODER_SPECS.get(str(model_type))):
        return None
    first = [open_checkpoint(model.tokenizer_path)] if model.tokenizer_path else []
    files = (file for each in (*first, checkpoint) for file in each.extra_files(spec.encoder))
    file = None
    strings: EncoderStrings | str = "there is no such file"
    try:
        if file := next(files, None):
            strings = EncoderStrings.read(file, spec.instructions)
    except ChituError as error:
        if model.trust_remote_code and not file:
            raise
        strings = str(error)  # most chats need none of it
    if model.trust_remote_code:
        return CheckpointEncoder(spec, file, strings)
    return BuiltInEncoder(spec, strings)


def _chosen_template(choice: str) -> str:
    built_in = {file.stem: file for file in _BUILT_IN_TEMPLATES.glob("*.jinja")}
    file = built_in.get(choice) or expand_home(choice)
    if not file.is_file():
        raise ChituError(
            f"models.chat_template is {choice!r}, which is neither a file "
            f"nor a built-in template ({', '.join(sorted(built_in))})."
        )
    return read_text(file)


def _through_transformers(location: str, *, trust_remote_code: bool) -> Tokenizer:
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise ChituError("This tokenizer needs transformers: pip install transformers") from None
    try:
        loaded: Any = AutoTokenizer.from_pretrained(
            expand_home(location).as_posix(),
            use_fast=False,
            trust_remote_code=trust_remote_code,
        )
    except Exception as error:  # it runs the checkpoint's code, which may raise anything
        cause = str(error).strip().partition("\n")[0]
        if "trust_remote_code" in str(error):
            cause = "it is the checkpoint's own code, which needs models.trust_remote_code=true."
        raise ChituError(f"transformers can't load the tokenizer of {location}: {cause}") from error
    named_tokens = _named_tokens(loaded.special_tokens_map)
    if loaded.is_fast:
        return FastTokenizer(loaded.backend_tokenizer, named_tokens)
    return SlowTokenizer(loaded, named_tokens)


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """Tokens such as `bos_token`, each written as a string or as an object with `content`."""
    return {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }
