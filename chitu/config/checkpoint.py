"""Finds a checkpoint's files, in a folder or on the Hugging Face Hub.

The Hub's client locks each file that it downloads, so processes may fetch at the same time.
"""

import json
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from chitu.errors import ChituError

METADATA = [
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
]
WEIGHT_FORMATS = {"safetensors": ["*.safetensors"], "bin": ["pytorch_model*.bin"]}
WEIGHT_FORMATS["auto"] = WEIGHT_FORMATS["safetensors"] + WEIGHT_FORMATS["bin"]  # the first wins
DUPLICATES = ["*/*", "consolidated*"]  # the same weights again, for other runtimes


def fetch_metadata(location: str) -> Path:
    """The folder that holds a checkpoint's config, tokenizer and templates."""
    return _local_folder(location) or _snapshot(location, METADATA)


def fetch_weights(location: str, load_format: str = "auto") -> Path:
    """The folder that holds a checkpoint's weights, beside its metadata."""
    if folder := _local_folder(location):
        return folder
    for shards in (patterns := WEIGHT_FORMATS[load_format]):
        folder = _snapshot(location, [*METADATA, shards, f"{shards}.index.json"])
        if any(folder.glob(shards)):
            return folder
    raise ChituError(f"{location} has no weights that chitu reads ({' or '.join(patterns)})")


def fetch_file(location: str, name: str) -> Path:
    """Where one more file of a checkpoint lies, if the checkpoint has it."""
    return (_local_folder(location) or _snapshot(location, [name], ignored=None)) / name


def is_hub_id(location: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", location, re.ASCII) is not None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # given bytes, json detects the encoding and BOM
    except OSError as error:
        raise ChituError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ChituError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ChituError(f"{path} must hold a JSON object")
    return content


def read_architecture(path: Path) -> dict[str, Any]:
    """config.json, or that of a folder. Of a vision-language model, the language model's part."""
    config = read_json(path if path.is_file() else path / "config.json")
    text = config.pop("text_config", None)
    return (
        text | {k: v for k, v in config.items() if v is not None}
        if isinstance(text, dict)
        else config
    )


def _local_folder(location: str) -> Path | None:
    """None for a Hub id. A folder wins over a Hub id of the same name."""
    path = Path(location).expanduser()
    if location and path.is_dir():
        return path
    if path.is_file():
        raise ChituError(f"{location} is a file; give the folder that holds config.json")
    if not is_hub_id(location):
        raise ChituError(f"{location!r} is neither a folder nor a Hub id such as Qwen/Qwen3-0.6B")
    return None


def _served_commit(repo: str) -> str | None:
    """The one that its files come from. A mirror may name a later one, which it doesn't have."""
    import huggingface_hub as hub

    with suppress(Exception):  # taking the snapshot meets the same fault, and reports it
        return hub.get_hf_file_metadata(hub.hf_hub_url(repo, "config.json")).commit_hash
    return None


def _snapshot(repo: str, patterns: list[str], ignored: list[str] | None = DUPLICATES) -> Path:
    import huggingface_hub as hub  # slow to import, and a local folder never needs it
    from huggingface_hub import errors

    download = partial(
        hub.snapshot_download, repo, allow_patterns=patterns, ignore_patterns=ignored
    )
    try:
        with suppress(errors.CachedRepoTreeNotFoundError, errors.LocalEntryNotFoundError):
            # Only the repo's cached listing tells a whole download from an interrupted one.
            hub.get_cached_repo_tree(repo)
            return Path(download(local_files_only=True))
        folder = Path(download(revision=(commit := _served_commit(repo))))
        if commit:
            hub.hf_hub_download(repo, "config.json")  # notes in the cache which commit is main
        return folder
    except errors.GatedRepoError:
        raise ChituError(
            f"{repo} is gated: accept its terms at https://huggingface.co/{repo}, then set HF_TOKEN"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ChituError(
            f"{repo} is neither a folder nor a model on the Hub (a private one needs HF_TOKEN)"
        ) from None
    except Exception as error:  # the client's transports share no narrower base class
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise ChituError(
            f"cannot download {repo} ({cause}). Check the network and the disk, "
            "or give a local copy with models.ckpt_dir=<folder>"
        ) from None
