"""The program that has transformers convert a tokenizer, for `vocabularies`.

Its arguments are a kind and a file. It prints a tokenizer.json, the named tokens, and whose way of
splitting text it had to assume. It chooses the class itself: AutoTokenizer goes by the model's type
too, and may then take a class that reads other files, or leaves the vocabulary empty.
"""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from tokenizers import decoders, normalizers

from chitu.checkpoint.hf import read_config_file, read_json


def main() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers starts sooner without it
    read = {"sentencepiece": _sentencepiece, "tiktoken": _tiktoken, "merges": _merges}[sys.argv[1]]
    file = Path(sys.argv[2])
    try:
        with redirect_stdout(sys.stderr):
            config = file.with_name("tokenizer_config.json")
            loaded, assumption = read(file, read_json(config) if config.is_file() else {})
    except ImportError as error:
        sys.exit(f"{' '.join(str(error).split())}. Run `pip install -U transformers`")
    except Exception as error:  # the libraries have no narrower type
        sys.exit(" ".join(str(error).split()) or repr(error))
    named = {key: str(token) for key, token in loaded.special_tokens_map.items()}
    json.dump([loaded.backend_tokenizer.to_str(), named, assumption], sys.stdout)


def _sentencepiece(file: Path, settings: dict[str, Any]) -> tuple[Any, None]:
    """The general class follows the file's own scores and normalizer, as Llama's does not."""
    from sentencepiece import SentencePieceProcessor
    from transformers import TokenizersBackend

    original = SentencePieceProcessor(model_file=str(file))  # transformers hides what is wrong
    adds_bos = settings.get("add_bos_token", original.bos_id() >= 0)
    loaded = TokenizersBackend.from_pretrained(file.parent, add_bos_token=adds_bos, legacy=False)
    backend = loaded.backend_tokenizer
    unmarks = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if original.normalize("a").startswith("▁"):
        if settings.get("add_prefix_space") is False:
            backend.pre_tokenizer[0].prepend_scheme = "never"
        else:
            unmarks.append(decoders.Strip(" ", left=1))
            # With `legacy`, a space follows each added token too. llguidance knows to leave out a
            # Prepend when it encodes forced text, but not what transformers writes in its place.
            if settings.get("legacy") is not False:
                steps = [backend.normalizer[at] for at in range(len(backend.normalizer))]
                backend.normalizer = normalizers.Sequence([*steps, normalizers.Prepend("▁")])
    backend.decoder = decoders.Sequence(unmarks)  # llguidance knows the kind by its ByteFallback
    return loaded, None


def _tiktoken(file: Path, settings: dict[str, Any]) -> tuple[Any, str]:
    from transformers import TokenizersBackend

    adds_bos = settings.get("add_bos_token", "bos_token" in settings)
    loaded = TokenizersBackend.from_pretrained(file.parent, add_bos_token=adds_bos)
    return loaded, "Llama 3's way"


def _merges(file: Path, settings: dict[str, Any]) -> tuple[Any, str | None]:
    from transformers import GPT2Tokenizer
    from transformers.models.auto import tokenization_auto as auto

    config = file.with_name("config.json")
    model_type = read_config_file(config).get("model_type", "") if config.is_file() else ""
    for name in (settings.get("tokenizer_class"), auto.TOKENIZER_MAPPING_NAMES.get(model_type)):
        kind = auto.tokenizer_class_from_name(name.removesuffix("Fast")) if name else None
        if kind and kind.vocab_files_names.get("merges_file") == "merges.txt":
            return kind.from_pretrained(file.parent), None
    return GPT2Tokenizer.from_pretrained(file.parent), "GPT-2's way"


if __name__ == "__main__":
    main()
