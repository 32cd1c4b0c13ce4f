"""Finds a GGUF model's files: by a path, by a tag in a repo on the Hub, or in Ollama's store."""

import re
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path, PurePosixPath

import msgspec

from chitu.checkpoint.gguf.header import Header, read_header
from chitu.checkpoint.hf import announce_download, hub_errors, snapshot_bar
from chitu.config.sources import is_hub_id, is_there, ollama_manifest
from chitu.errors import ChituError
from chitu.utils.paths import expand_home

_SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
_COMPANIONS = re.compile(r"mmproj|imatrix\.gguf$|^mtp[-_.]", re.IGNORECASE)  # of a model
_OLLAMA_LAYER = "application/vnd.ollama.image."


@dataclass(frozen=True)
class File(ABC):
    name: str
    size: int
    version: int | str  # a file that is replaced has another

    @abstractmethod
    def read(self, start: int, stop: int) -> bytes: ...

    @abstractmethod
    def fetch(self) -> Path:
        """Downloads it if need be."""

    @property
    def header(self) -> Header:
        return _header(self)


@dataclass(frozen=True)
class _LocalFile(File):
    def read(self, start: int, stop: int) -> bytes:
        try:
            with self.fetch().open("rb") as file:
                file.seek(start)
                return file.read(stop - start)
        except OSError as error:
            raise ChituError(f"cannot read {self.name}: {error.strerror}") from None

    def fetch(self) -> Path:
        return Path(self.name)


@dataclass(frozen=True)
class _HubFile(File):
    """Its header is read by ranges, so a model is checked and planned before it is downloaded."""

    repo: str = field(kw_only=True)

    def read(self, start: int, stop: int) -> bytes:
        import huggingface_hub as hub

        url = hub.hf_hub_url(self.repo, self.name, revision=str(self.version))
        headers = hub.utils.build_hf_headers()  # type: ignore[attr-defined]
        headers["Range"] = f"bytes={start}-{stop - 1}"
        with (
            hub_errors(self.repo),
            hub.get_session().stream("GET", url, headers=headers, follow_redirects=True) as reply,
        ):
            hub.hf_raise_for_status(reply)
            if reply.status_code == 206:
                return reply.read()
        return _local(self.fetch()).read(start, stop)  # a mirror that serves only whole files

    def fetch(self) -> Path:
        import huggingface_hub as hub

        with hub_errors(self.repo):
            announce_download(self.repo, str(self.version), {self.name: self.size})
            return Path(hub.hf_hub_download(self.repo, self.name, revision=str(self.version)))


def find_files(location: str) -> list[File]:
    """All parts of the model, in order."""
    repo, _, tag = location.partition(":")
    return local_files(location) or _on_hub(repo, tag)


def local_files(location: str) -> list[File] | None:
    """The same, or None if they have yet to be downloaded."""
    if is_there(location):
        path = expand_home(location).absolute()
        return [_local(path.with_name(name)) for name in _parts(path.name)]
    if manifest := ollama_manifest(location):
        return [_local(_ollama_blob(location, manifest))]
    repo, _, tag = location.partition(":")
    if not (tag and is_hub_id(repo)):
        raise ChituError(f"there is no file {location}")
    return _in_hub_cache(repo, tag)


@lru_cache(maxsize=64)  # a process opens its checkpoint several times
def _header(file: File) -> Header:
    return read_header(file.name, file.size, file.read)


def _local(path: Path) -> File:
    try:
        status = path.stat()
    except OSError as error:
        raise ChituError(f"cannot read {path}: {error.strerror}") from None
    return _LocalFile(str(path), status.st_size, status.st_mtime_ns)


def _parts(name: str) -> list[str]:
    """Any part of a split model stands for them all."""
    if not (found := _SPLIT.search(name)):
        return [name]
    numbers = range(1, max(int(found[2]), 1) + 1)
    return [_SPLIT.sub(f"-{number:05}-of-{found[2]}", name) for number in numbers]


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: str


class _Manifest(msgspec.Struct):
    layers: list[_Layer]


def _ollama_blob(name: str, manifest: Path) -> Path:
    try:
        layers = msgspec.json.decode(manifest.read_bytes(), type=_Manifest).layers
    except (OSError, msgspec.DecodeError) as error:
        raise ChituError(f"{manifest} is not a manifest of Ollama's: {error}") from None
    digests = {layer.media_type.removeprefix(_OLLAMA_LAYER): layer.digest for layer in layers}
    if "adapter" in digests:
        raise ChituError(f"Ollama's {name} has an adapter, which chitu does not apply")
    if not re.fullmatch(r"sha256:[0-9a-f]{64}", digest := digests.get("model", "")):
        raise ChituError(f"Ollama's {name} has no GGUF file on this machine")
    return manifest.parents[4] / "blobs" / digest.replace(":", "-")


def _in_hub_cache(repo: str, tag: str) -> list[File] | None:
    """The cache comes first: a second start needs no network, and all ranks get one revision."""
    import huggingface_hub as hub  # slow to import, and a local file never needs it
    from huggingface_hub import errors

    with suppress(errors.CachedRepoTreeNotFoundError, errors.HFValidationError):
        listed = [entry.path for entry in hub.get_cached_repo_tree(repo)]
        if len(found := _tagged(listed, tag)) == 1:
            paths = [hub.try_to_load_from_cache(repo, name) for name in _parts(found[0])]
            if all(isinstance(path, str) for path in paths):
                return [_local(Path(str(path))) for path in paths]
    return None


def _on_hub(repo: str, tag: str) -> list[File]:
    import huggingface_hub as hub

    with hub_errors(repo):
        # A snapshot of no files leaves the repo's commit and its listing in the cache.
        no_bar = snapshot_bar(shown=False)
        commit = Path(hub.snapshot_download(repo, allow_patterns=[], tqdm_class=no_bar)).name
        sizes = {entry.path: entry.size for entry in hub.get_cached_repo_tree(repo)}
    if len(found := _tagged(list(sizes), tag)) != 1:
        choices = ", ".join(found or _models(list(sizes))) or "none at all"
        raise ChituError(
            f"{repo} has {'several GGUF files' if found else 'no GGUF file'} for {tag}. After the "
            f"colon, give the end of a file's name. It has {choices}"
        )
    if missing := [name for name in _parts(found[0]) if name not in sizes]:
        raise ChituError(f"{repo} lacks {missing[0]}")
    return [_HubFile(name, sizes[name], commit, repo=repo) for name in _parts(found[0])]


def _models(listed: list[str]) -> list[str]:
    """The first file of each."""
    return sorted({_parts(name)[0] for name in listed if name.endswith(".gguf")})


def _tagged(listed: list[str], tag: str) -> list[str]:
    """Those whose names end in the tag. Q4_K_M means UD-Q4_K_M only if there is no plain one."""

    def stem(name: str) -> str:
        return _SPLIT.sub("", name).removesuffix(".gguf").lower()

    ending = re.compile(rf"(?:^|[-_./]){re.escape(stem(tag))}$")
    found = [
        name
        for name in _models(listed)
        if ending.search(stem(name))
        and (_COMPANIONS.search(tag) or not _COMPANIONS.search(PurePosixPath(name).name))
    ]
    found = [name for name in found if not stem(name).endswith(f"ud-{stem(tag)}")] or found
    # A model may be there both whole and in parts.
    return [name for name in found if _SPLIT.sub("", name) not in set(found) - {name}]
