"""A model's tokenizer as transformers has it, for scripts that render and encode prompts."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers

from chitu.config.checkpoint import fetch_metadata
from chitu.config.schema import Config
from chitu.errors import ChituError
from chitu.text.loading import load_template
from chitu.text.tokenizer import NO_TEXT, Tokenizer


def hf_tokenizer(config: Config, own: Tokenizer) -> Any:
    """With the chat template that `chat` uses. `own` is the tokenizer that the front has loaded."""
    if not own.has_text:
        raise ChituError(NO_TEXT)
    try:
        import transformers
    except ImportError:
        raise ChituError("get_tokenizer() needs transformers: pip install transformers") from None
    model = config.models
    location = model.tokenizer_path or model.location
    if config.debug.miniature:
        backend = tokenizers.Tokenizer.from_str(own.to_json() or "")
        wrap: Any = transformers.PreTrainedTokenizerFast
        tokenizer = wrap(tokenizer_object=backend, **own.named_tokens)
    else:
        # The files at hand need no network, but a checkpoint's code is not among them.
        source = (
            Path(location).expanduser() if model.trust_remote_code else fetch_metadata(location)
        )
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                source.as_posix(), trust_remote_code=model.trust_remote_code
            )
        except Exception as error:  # it may run the checkpoint's code, which may raise anything
            cause = str(error).strip().partition("\n")[0]
            raise ChituError(
                f"transformers can't load the tokenizer of {location}: {cause}"
            ) from error
    if template := model.chat_template or (config.debug.miniature and "chatml"):
        tokenizer.chat_template = load_template(replace(model, chat_template=template))
    return tokenizer
