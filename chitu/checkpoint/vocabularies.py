"""Builds the tokenizer of a checkpoint that has no tokenizer.json, from the files that it has.

No code of the checkpoint's is run.
"""

import base64
import json
import logging
import re
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer
from tokenizers.processors import TemplateProcessing

from chitu.checkpoint import bpe
from chitu.errors import ChituError

logger = logging.getLogger(__name__)

_KIMI_CLASS = "tokenization_kimi.TikTokenTokenizer"
_KIMI_RESERVED = 256  # ids after the ranks, of which tokenizer_config.json names some

_MODULES = {"protobuf": "google.protobuf"}  # where a package's name is not its module's
_OTHERWISE = "set models.tokenizer_path to a folder or Hub id that has a tokenizer.json"


@dataclass(frozen=True)
class Converted:
    tokenizer: Tokenizer
    named_tokens: dict[str, str]  # such as `bos_token`, where the format implies them


def is_kimi(settings: Mapping[str, Any]) -> bool:
    """`settings` is tokenizer_config.json."""
    return _KIMI_CLASS in str(settings.get("auto_map"))


def convert(folder: Path, settings: Mapping[str, Any]) -> Converted:
    """`settings` is tokenizer_config.json."""
    code = settings.get("auto_map") or {}
    if (isinstance(code, list) or "AutoTokenizer" in code) and not is_kimi(settings):
        raise ChituError(
            f"{folder} has no tokenizer.json, and its tokenizer is its own code. Set "
            f"models.trust_remote_code=true to run that, or {_OTHERWISE}."
        )
    readers: dict[tuple[str, ...], Callable[[Path, Mapping[str, Any]], Converted]] = {
        ("tekken.json",): _tekken,
        ("tiktoken.model",): _kimi,
        ("tokenizer.model",): _tokenizer_model,
        ("vocab.json", "merges.txt"): lambda file, _: _by_transformers("merges", file),
    }
    for names, read in readers.items():
        if all((folder / name).is_file() for name in names):
            file = folder / names[0]
            try:
                if _start_of(file).startswith(b"version https://git-lfs"):
                    raise ChituError(f"{file} is a Git LFS pointer: run `git lfs pull`")
                return read(file, settings)
            except ChituError:
                raise
            except Exception as error:  # the library has no narrower type
                cause = f"it lacks {error}" if isinstance(error, KeyError) else error
                raise ChituError(f"{file} is not a tokenizer: {cause}") from error
    known = ", ".join(" with ".join(names) for names in readers)
    raise ChituError(
        f"{folder} has no tokenizer.json, and none of {known}. Set models.tokenizer_path to a "
        "folder or Hub id that has one, or models.tokenizer_mode to slow or none."
    )


def _kimi(file: Path, settings: Mapping[str, Any]) -> Converted:
    if not is_kimi(settings):
        raise ChituError(
            f"{file} does not say how text is split, and tokenizer_config.json does not name "
            f"Kimi's tokenizer, which is the one that chitu knows. Instead, {_OTHERWISE}."
        )
    lines = map(bytes.split, filter(bytes.strip, file.read_bytes().splitlines()))
    ranks = {base64.b64decode(piece, validate=True): int(rank) for piece, rank in lines}
    if sorted(ranks.values()) != list(range(len(ranks))):
        raise ValueError("its ranks have gaps")
    named = {int(token): entry for token, entry in settings["added_tokens_decoder"].items()}
    entries = {
        token: named.get(token, {"content": f"<|reserved_token_{token}|>"})
        for token in range(len(ranks), max(len(ranks) + _KIMI_RESERVED - 1, *named) + 1)
    }
    added = {
        token: AddedToken(entry["content"], special=entry.get("special", True), normalized=False)
        for token, entry in entries.items()
    }
    return Converted(_from_ranks(ranks, added, bpe.KIMI), {})


def _tekken(file: Path, settings: Mapping[str, Any]) -> Converted:
    """Mistral's. Special tokens take the first ids, and the last ranks go unused."""
    content = json.loads(file.read_bytes())
    config = content["config"]
    if not content.get("special_tokens"):
        raise ChituError(f"{file} is too old to list its special tokens. Instead, {_OTHERWISE}.")
    named = {entry["rank"]: entry["token_str"] for entry in content["special_tokens"]}
    first = config["default_num_special_tokens"]
    added = {
        token: AddedToken(named.get(token, f"<SPECIAL_{token}>"), special=True, normalized=False)
        for token in range(first)
    }
    ranks = {
        base64.b64decode(entry["token_bytes"]): first + entry["rank"]
        for entry in content["vocab"][: config["default_vocab_size"] - first]
    }
    tokenizer = _from_ranks(ranks, added, config["pattern"])
    bos = ("<s>", tokenizer.token_to_id("<s>"))
    tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[bos])
    return Converted(tokenizer, {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"})


def _from_ranks(ranks: dict[bytes, int], added: dict[int, AddedToken], pattern: str) -> Tokenizer:
    if not all(bytes([byte]) in ranks for byte in range(256)):
        raise ValueError("some bytes have no token")
    ids = {piece.decode("latin-1").translate(bpe.LETTER_OF): rank for piece, rank in ranks.items()}
    merges = bpe.merges_of(sorted(ids, key=ids.__getitem__), ids)
    ids |= {entry.content: token for token, entry in added.items()}
    tokenizer = bpe.byte_level(ids, merges, [pattern], whole_words=True)
    tokenizer.add_tokens(list(added.values()))
    return tokenizer


def _tokenizer_model(file: Path, settings: Mapping[str, Any]) -> Converted:
    """It is SentencePiece's, except that Llama 3 gives this name to tiktoken's ranks."""
    if re.match(rb"[A-Za-z0-9+/=]+ \d+\r?\n", _start_of(file)):
        return _by_transformers("tiktoken", file, ["tiktoken"])
    return _by_transformers("sentencepiece", file, ["sentencepiece", "protobuf"])


def _by_transformers(kind: str, file: Path, packages: Sequence[str] = ()) -> Converted:
    """In a process of its own, so that this one imports neither transformers nor torch."""
    if missing := [name for name in ("transformers", *packages) if not _is_installed(name)]:
        raise ChituError(
            f"{file.parent} has {file.name} but no tokenizer.json. To have it converted, run "
            f"`pip install {' '.join(missing)}`. Or {_OTHERWISE}."
        )
    command = [sys.executable, "-P", "-m", "chitu.checkpoint.conversion", kind, str(file)]
    ended = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if ended.returncode:
        lines = ended.stderr.decode(errors="replace").strip().splitlines()
        cause = lines[-1] if lines else f"it exited with status {ended.returncode}"
        raise ChituError(f"transformers can't convert {file}: {cause}")
    source, named_tokens, assumption = json.loads(ended.stdout)
    if assumption:
        logger.warning("%s does not say how text is split, so %s is assumed", file, assumption)
    return Converted(Tokenizer.from_str(source), named_tokens)


def _is_installed(package: str) -> bool:
    try:
        return find_spec(_MODULES.get(package, package)) is not None
    except ModuleNotFoundError:  # its parent is missing too
        return False


def _start_of(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.read(64)
