"""Hugging Face's checkpoints: a folder of JSON files and shards, on disk or on the Hub.

The Hub's client locks each file that it downloads, so processes may fetch at the same time.
"""

import glob
import json
import logging
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from chitu.checkpoint.base import Checkpoint, RawTensor, TensorFiles, Unpickle
from chitu.config.sources import is_hub_id, read_text
from chitu.errors import ChituError
from chitu.utils.paths import expand_home

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from chitu.checkpoint.vocabularies import Converted

logger = logging.getLogger(__name__)

METADATA = [
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
]
# Large, and so downloaded only where there is no tokenizer.json.
RANKS = ["tekken.json", "tiktoken.model"]
ENCODERS = {  # Python that some families ship in place of a chat template
    "deepseek_v4": "encoding/encoding_dsv4.py",
    "deepseek_v32": "encoding/encoding_dsv32.py",
}
ADAPTER = ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"]
# Where some tools keep what config.json's quantization_config should say, and their methods.
QUANTISATION_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
MODULES = "modules.json"  # lists the stages of a sentence-transformers folder
PIPELINE = [MODULES, "config_sentence_transformers.json", "sentence_*_config.json", "*/config.json"]
SMALL_FILES = [*METADATA, MODULES, ADAPTER[0], *QUANTISATION_FILES]

INDEX = ".index.json"
# For each format, transformers' name for a whole model's file, and a pattern for any shard.
WEIGHT_FORMATS = {
    "safetensors": {"model.safetensors": "*.safetensors"},
    "bin": {"pytorch_model.bin": "pytorch_model*.bin"},
}
WEIGHT_FORMATS["auto"] = WEIGHT_FORMATS["safetensors"] | WEIGHT_FORMATS["bin"]  # the first wins
# Copies for other runtimes, adapters, and what macOS leaves beside a file.
NOT_SHARDS = ["*/*", "consolidated*", "adapter_model*", ".*"]
GGUF_HINT = "For a GGUF model, give its file, or its type after the Hub id, as in ID:Q4_K_M"


class HFCheckpoint(Checkpoint):
    def __init__(self, location: str, load_format: str = "auto") -> None:
        super().__init__(location)
        self._load_format = load_format
        self._folder = _local_folder(location) or _snapshot(location, SMALL_FILES)

    def has_config(self) -> bool:
        _refuse_adapter(self._folder)
        return (self._folder / "config.json").is_file()

    def config(self) -> dict[str, Any]:
        _refuse_adapter(self._folder)  # an adapter alone has no config.json, which is not its fault
        if not (file := self._folder / "config.json").exists():
            raise ChituError(f"cannot read {file}: there is no such file. {GGUF_HINT}")
        config = read_config_file(file)
        modelopt = self._optional_json("hf_quant_config.json")
        if modelopt and not config.get("quantization_config"):
            config["quantization_config"] = {"quant_method": "modelopt"} | modelopt
        return config

    def settled_config(self) -> dict[str, Any]:
        if not self._tie_is_in_doubt():
            return self.config()
        shards = (shard for shard in self.weight_files() if shard.suffix != ".bin")
        names = (name for shard in shards for name in open_safetensors(shard)[0])
        has_head = any(name.endswith("lm_head.weight") for name in names)
        return self.config() | {"tie_word_embeddings": not has_head}

    def generation_config(self) -> dict[str, Any]:
        return self._optional_json("generation_config.json")

    def image_processor_config(self) -> dict[str, Any]:
        found = {file.name: read_json(file) for file in self.extra_files("*processor_config.json")}
        newer = found.get("processor_config.json", {}).get("image_processor")
        return newer or found.get("preprocessor_config.json", {})

    def tokenizer(self) -> "Tokenizer":
        from tokenizers import AddedToken, Tokenizer  # a rank seldom needs it

        if not (file := self._folder / "tokenizer.json").is_file():
            return self._converted.tokenizer
        try:
            tokenizer: Tokenizer = Tokenizer.from_str(file.read_text("utf-8-sig"))
        except Exception as error:  # the library has no narrower type
            raise ChituError(f"{file} is not a tokenizer: {error}") from error
        # Some checkpoints list their newest tokens only in tokenizer_config.json.
        added = self.tokenizer_config().get("added_tokens_decoder", {})
        for token in sorted(added, key=int):
            if tokenizer.token_to_id(added[token]["content"]) is None:
                tokenizer.add_tokens([AddedToken(**added[token])])
        return tokenizer

    def implied_tokens(self) -> dict[str, str]:
        return {} if (self._folder / "tokenizer.json").is_file() else self._converted.named_tokens

    def tokenizer_config(self) -> dict[str, Any]:
        older = self._optional_json("special_tokens_map.json")
        return older | self._optional_json("tokenizer_config.json")

    def chat_template(self) -> str | None:
        if (file := self._folder / "chat_template.jinja").is_file():
            return read_text(file)
        # A vision-language model may have it only in its processor's file.
        source: str | list[dict[str, str]] | None = self.tokenizer_config().get(
            "chat_template"
        ) or self._optional_json("chat_template.json").get("chat_template")
        if isinstance(source, list):
            return next((entry["template"] for entry in source if entry["name"] == "default"), None)
        return source

    def tensors(self, unpickle: Unpickle) -> dict[str, RawTensor]:
        shards = self.weight_files()
        _warn_of_two_saves(shards)
        tensors: dict[str, RawTensor] = {}
        files = TensorFiles()
        for shard in shards:
            with _checked_shard(shard):
                found = unpickle(shard) if shard.suffix == ".bin" else _safetensors(shard, files)[0]
            if twice := found.keys() & tensors.keys():
                raise ChituError(f"the tensor {min(twice)} is in {shard} and in another file too")
            tensors |= found
        return tensors

    def weight_files(self) -> list[Path]:
        return weight_files(self.hf_folder(weights=True), self._load_format)

    def save_metadata(self, folder: Path) -> None:
        for path in self._ranks():
            shutil.copyfile(path, folder / path.name)
        for pattern in METADATA:
            for path in filter(Path.is_file, self._folder.glob(pattern)):
                shutil.copyfile(path, folder / path.name)
        for pattern in PIPELINE if (self._folder / MODULES).is_file() else ():
            for path in self.extra_files(pattern):
                copy = folder.joinpath(*path.parts[-len(Path(pattern).parts) :])
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, copy)
        if self._tie_is_in_doubt():
            (folder / "config.json").write_text(json.dumps(self.settled_config(), indent=2))
        if name := ENCODERS.get(self.config().get("model_type", "")):
            for encoder in self.extra_files(name):
                (folder / name).parent.mkdir()
                shutil.copyfile(encoder, folder / name)

    def hf_folder(self, *, weights: bool = False) -> Path:
        if not weights:
            return self._folder
        return _fetch_weights(self.location, self._folder, self._load_format)

    def extra_files(self, pattern: str) -> list[Path]:
        folder = _local_folder(self.location) or _snapshot(self.location, [pattern], ignored=None)
        return sorted(filter(Path.is_file, folder.glob(pattern)))

    def extra_quantization_configs(self) -> dict[str, dict[str, Any]]:
        return {
            name: {"quant_method": method} | read_json(self._folder / name)
            for name, method in QUANTISATION_FILES.items()
            if (self._folder / name).is_file()
        }

    @cached_property
    def _converted(self) -> "Converted":
        from chitu.checkpoint.vocabularies import convert  # a rank seldom needs it

        self._ranks()  # downloads them
        return convert(self._folder, self.tokenizer_config())

    def _tie_is_in_doubt(self) -> bool:
        """transformers saves a wrapper's default, true, even if it kept a head of its own."""
        outer = self._optional_json("config.json")
        inner = text if isinstance(text := outer.get("text_config"), dict) else {}
        return [level.get("tie_word_embeddings") for level in (outer, inner)] == [True, False]

    def _ranks(self) -> list[Path]:
        if (self._folder / "tokenizer.json").is_file():
            return []
        return [file for name in RANKS for file in self.extra_files(name)]

    def _optional_json(self, name: str) -> dict[str, Any]:
        return read_json(self._folder / name) if (self._folder / name).is_file() else {}


def open_safetensors(path: Path) -> tuple[dict[str, RawTensor], dict[str, str]]:
    """One file's tensors, and its metadata."""
    with _checked_shard(path):
        return _safetensors(path, TensorFiles())


def weight_files(folder: Path, load_format: str = "auto") -> list[Path]:
    """Those that transformers takes. Where it would find none, shards that no index lists."""
    entries = _entries(folder, load_format)
    for name in entries:
        if (folder / name).is_file():
            return [folder / shard for shard in _listed(folder, name)]
    _refuse_missing(folder, entries)
    for pattern in (patterns := WEIGHT_FORMATS[load_format].values()):
        if shards := _unlisted(folder, pattern):
            return shards
    raise ChituError(f"{folder} holds no weights ({' or '.join(patterns)}). {GGUF_HINT}")


def local_weight_files(location: str, load_format: str) -> list[Path]:
    """By a folder, or by what the Hub's cache has of a repo. Nothing is downloaded."""
    if folder := _local_folder(location):
        return weight_files(folder, load_format)
    import huggingface_hub as hub  # slow to import, and a local folder never needs it

    with hub_errors(location):
        config = hub.try_to_load_from_cache(location, "config.json")
    return weight_files(Path(config).parent, load_format) if isinstance(config, str) else []


def read_json(path: Path) -> dict[str, Any]:
    if not (text := read_text(path)).strip():
        raise ChituError(f"{path} is empty; it must hold a JSON object")
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ChituError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ChituError(f"{path} must hold a JSON object")
    return content


def read_config_file(path: Path) -> dict[str, Any]:
    """A config.json. Of a vision-language model, the language model's part."""
    config: dict[str, Any] = with_infinities(read_json(path))
    if not isinstance(text := config.pop("text_config", None), dict):
        return config
    flat = text | {key: value for key, value in config.items() if value is not None}
    # Some wrappers take any of several language models, as mistral3 does.
    outer, inner = flat.get("model_type"), text.get("model_type")
    return flat if inner in (None, outer, f"{outer}_text") else flat | {"text_model_type": inner}


def with_infinities(value: Any) -> Any:
    """JSON has none, so transformers writes {"__float__": "Infinity"}."""
    if isinstance(value, list):
        return [with_infinities(each) for each in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"} and value["__float__"] in ("Infinity", "-Infinity", "NaN"):
        return float(value["__float__"])
    return {key: with_infinities(each) for key, each in value.items()}


def _fetch_weights(location: str, folder: Path, load_format: str) -> Path:
    """The folder that holds a checkpoint's `weight_files`. `folder` has its metadata."""
    _refuse_adapter(folder)
    if _local_folder(location):
        return folder

    def download(names: Iterable[str]) -> Path:
        patterns = [*SMALL_FILES, *map(glob.escape, names)]
        return _snapshot(location, patterns, ignored=[f"{small}/*" for small in SMALL_FILES])

    # Asking for a file that the repo lacks costs nothing, as its listing is cached by now.
    for name in (entries := _entries(folder, load_format)):
        if ((folder := download([name])) / name).is_file():
            return download([name, *_listed(folder, name)])
    _refuse_missing(location, entries)
    for pattern in (patterns := WEIGHT_FORMATS[load_format].values()):
        if _unlisted(folder := _snapshot(location, [*SMALL_FILES, pattern]), pattern):
            return folder
    raise ChituError(
        f"{location} has no weights that chitu reads ({' or '.join(patterns)}). {GGUF_HINT}"
    )


def _refuse_adapter(folder: Path) -> None:
    """transformers would apply it, so the weights alone are not the model that is meant."""
    if found := [name for name in ADAPTER if (folder / name).exists()]:
        raise ChituError(
            f"{folder} holds an adapter ({', '.join(found)}). Name it in serve.lora_modules, "
            "beside its base model in a folder without those files. Or merge the two with PEFT's "
            "merge_and_unload(), and save that to a new folder"
        )


@contextmanager
def _checked_shard(path: Path) -> Iterator[None]:
    """Explains whatever goes wrong with opening it."""
    try:
        with path.open("rb") as file:
            if file.read(64).startswith(b"version https://git-lfs"):
                raise ChituError(f"{path} is a Git LFS pointer, not weights: run `git lfs pull`")
        yield
    except FileNotFoundError:
        raise ChituError(f"the shard {path} is missing") from None
    except (OSError, EOFError, RuntimeError, SafetensorError) as error:
        cause = str(error).partition("\n")[0] or "it ends early"
        raise ChituError(f"{path} is truncated or damaged: {cause}") from None


def _safetensors(path: Path, files: TensorFiles) -> tuple[dict[str, RawTensor], dict[str, str]]:
    """The library would parse the whole header for each read, so it only checks the file."""
    with safe_open(path, "numpy"), path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = file.tell()
    metadata = header.pop("__metadata__", None) or {}
    tensors = {
        name: files.tensor(
            path,
            tuple(entry["shape"]),
            entry["dtype"],
            *(data + offset for offset in entry["data_offsets"]),
        )
        for name, entry in header.items()
    }
    return tensors, metadata


def _warn_of_two_saves(shards: list[Path]) -> None:
    """Saving in shards leaves an earlier save's whole file, and saving whole leaves an index."""
    for whole in (shard for shard in shards if shard.name in WEIGHT_FORMATS["auto"]):
        if len(shards) == 1 and any(whole.parent.glob(f"{whole.stem}*-of-*{whole.suffix}")):
            logger.warning(
                "%s has shards beside it. It is loaded and they are not, as in transformers: "
                "remove it if they are the later save",
                whole,
            )


def _entries(folder: Path, load_format: str) -> list[str]:
    """The whole files and indexes that transformers looks for, in its order."""
    file = folder / "config.json"
    named = read_json(file).get("transformers_weights") if file.is_file() else None
    if named is None:
        return [whole + ending for whole in WEIGHT_FORMATS[load_format] for ending in ("", INDEX)]
    path = Path(str(named))
    outside = path.is_absolute() or ".." in path.parts
    if outside or not path.name.removesuffix(INDEX).endswith(".safetensors"):
        raise ChituError(
            f"{file}: transformers_weights must name a safetensors file or index in the "
            f"checkpoint's folder, not {named}"
        )
    return [str(path)]


def _refuse_missing(where: Path | str, entries: list[str]) -> None:
    """A single entry is config.json's choice, and no other file may stand in for it."""
    if len(entries) == 1:
        raise ChituError(f"{where} lacks {entries[0]}, which is config.json's transformers_weights")


def _listed(folder: Path, name: str) -> list[str]:
    """An index's shards. Any other file stands for itself."""
    if not name.endswith(INDEX):
        return [name]
    if not isinstance(shards := read_json(folder / name).get("weight_map"), dict):
        raise ChituError(f"{folder / name} has no weight_map")
    return sorted(set(map(str, shards.values())))


def _unlisted(folder: Path, pattern: str) -> list[Path]:
    files = sorted(folder.glob(pattern))
    return [file for file in files if not any(fnmatch(file.name, each) for each in NOT_SHARDS)]


def _local_folder(location: str) -> Path | None:
    """None for a Hub id. A folder wins over a Hub id of the same name."""
    path = expand_home(location)
    if location and path.is_dir():
        return path
    if path.is_file():
        raise ChituError(f"{location} is a file; give the folder that holds config.json, or a GGUF")
    if not is_hub_id(location):
        raise ChituError(f"{location!r} is neither a folder nor a Hub id such as Qwen/Qwen3-0.6B")
    return None


def _served_commit(repo: str) -> str | None:
    """The commit that its files come from. A mirror may name a later one, which it doesn't have."""
    import huggingface_hub as hub

    with suppress(Exception):  # taking the snapshot meets the same fault, and reports it
        return hub.get_hf_file_metadata(hub.hf_hub_url(repo, "config.json")).commit_hash
    return None


def _sizes(
    repo: str, commit: str, patterns: list[str], ignored: list[str] | None
) -> dict[str, int]:
    """Of the files that a snapshot takes."""
    import huggingface_hub as hub
    from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

    with suppress(Exception):  # taking the snapshot meets the same fault, and reports it
        listed = hub.list_repo_tree(repo, recursive=True, revision=commit)
        sizes = {file.path: file.size for file in listed if isinstance(file, hub.RepoFile)}
        names = filter_repo_objects(sizes, allow_patterns=patterns, ignore_patterns=ignored)
        return {name: sizes[name] for name in names}
    return {}


def announce_download(repo: str, commit: str, sizes: dict[str, int]) -> bool:
    """Says how much of these files the cache lacks. Under a megabyte, it only returns False."""
    import huggingface_hub as hub

    cached = partial(hub.try_to_load_from_cache, repo, revision=commit)
    missing = sum(size for name, size in sizes.items() if not isinstance(cached(name), str))
    if missing >= 1e6:
        amount = f"{missing / 1e9:.1f} GB" if missing >= 1e9 else f"{missing / 1e6:.0f} MB"
        logger.info("downloading %s of %s to %s", amount, repo, hub.constants.HF_HUB_CACHE)
    return missing >= 1e6


def snapshot_bar(*, shown: bool) -> type[Any]:
    """A snapshot draws three bars. This keeps at most that of its bytes, and only on a terminal."""
    from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

    class Bar(tqdm):
        def __init__(self, **options: Any) -> None:
            if not (shown and options.get("name") == "huggingface_hub.snapshot_download"):
                options["disable"] = True
            layout = "{percentage:3.0f}%|{bar}| {n_fmt}B of {total_fmt}B, {remaining} left"
            options |= {"bar_format": layout, "leave": False}
            super().__init__(**options)  # type: ignore[no-untyped-call]

    return Bar


def _snapshot(repo: str, patterns: list[str], ignored: list[str] | None = NOT_SHARDS) -> Path:
    """The cache comes first: a second start needs no network, and all ranks get one revision."""
    import huggingface_hub as hub  # slow to import, and a local folder never needs it
    from huggingface_hub import errors

    download = partial(
        hub.snapshot_download, repo, allow_patterns=patterns, ignore_patterns=ignored
    )
    with hub_errors(repo):
        with suppress(errors.CachedRepoTreeNotFoundError, errors.LocalEntryNotFoundError):
            # Only the repo's cached listing tells a whole download from an interrupted one.
            hub.get_cached_repo_tree(repo)
            return Path(download(local_files_only=True))
        # Every process of a server asks for the small files at once, so none speaks of them.
        shown = bool(large := [pattern for pattern in patterns if pattern not in SMALL_FILES])
        if (commit := _served_commit(repo)) and large:
            shown = announce_download(repo, commit, _sizes(repo, commit, large, ignored))
        folder = Path(download(revision=commit, tqdm_class=snapshot_bar(shown=shown)))
        if commit:
            hub.hf_hub_download(repo, "config.json")  # notes in the cache which commit is main
        return folder


@contextmanager
def hub_errors(repo: str) -> Iterator[None]:
    """Explains whatever goes wrong with a download."""
    from huggingface_hub import errors

    try:
        yield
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
