"""A LoRA adapter as PEFT saves it: its settings, its tensors, and a digest of both."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from chitu.checkpoint.base import RawTensor
from chitu.checkpoint.hf import HFCheckpoint, open_safetensors, read_json
from chitu.errors import ChituError
from chitu.protocol.messages import Adapter

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Settings that change what an adapter computes in ways that chitu does not implement.
_UNSUPPORTED = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "target_parameters"),
    *("trainable_token_indices", "layer_replication", "alora_invocation_tokens", "arrow_config"),
)
_ALTERS_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")


class _Settings(msgspec.Struct):
    lora_alpha: Annotated[float, Meta(ge=-1e9, le=1e9)] = 8
    alpha_pattern: dict[str, float] = {}
    use_rslora: bool = False
    base_model_name_or_path: str | None = None


@dataclass(frozen=True)
class LoraModule:
    """It adds scale × B A x to a module's output."""

    a: RawTensor  # [rank, inputs]
    b: RawTensor  # [outputs, rank]
    scale: float


@dataclass(frozen=True)
class AdapterFiles:
    adapter: Adapter  # how a request names it
    base_model: str | None  # that it was trained on
    modules: dict[str, LoraModule]  # by their names in the base model

    @property
    def rank(self) -> int:
        return max(module.a.shape[0] for module in self.modules.values())


def open_adapter(location: str) -> AdapterFiles:
    """`location` is a folder or a Hub id. It refuses by name what chitu does not implement."""
    checkpoint, files = HFCheckpoint(location), []
    for name in (CONFIG, WEIGHTS):
        if not (found := checkpoint.extra_files(name)):
            raise ChituError(f"{location} is not a LoRA adapter in safetensors: it has no {name}")
        files += found
    settings, (tensors, _) = _settings(files[0]), open_safetensors(files[1])
    pairs: dict[str, dict[str, RawTensor]] = {}
    for name, tensor in tensors.items():
        if not (match := _TENSOR.fullmatch(name)):
            raise ChituError(
                f"{location} has {name}. chitu takes only lora_A and lora_B, and so no "
                "modules_to_save, biases or embeddings: merge this adapter into its model"
            )
        pairs.setdefault(match[1], {})[match[2]] = tensor
    if not pairs:
        raise ChituError(f"{files[1]} has no tensors")
    modules = {name: _module(name, pair, settings) for name, pair in pairs.items()}
    adapter = Adapter(str(files[0].parent.absolute()), _digest(files))
    return AdapterFiles(adapter, settings.base_model_name_or_path, modules)


def _settings(path: Path) -> _Settings:
    raw: dict[str, Any] = {k: v for k, v in read_json(path).items() if v is not None}
    if (kind := raw.get("peft_type", "LORA")) != "LORA":
        raise ChituError(f"{path} has the peft_type {kind}, and chitu takes only LORA")
    if key := next(filter(raw.get, _UNSUPPORTED), None):
        raise ChituError(f"{path} sets {key}, which chitu does not implement: merge this adapter")
    if str(init := raw.get("init_lora_weights")).lower().startswith(_ALTERS_THE_BASE):
        raise ChituError(
            f"{path} has init_lora_weights={init}, which assumes an altered model: "
            "save it with PEFT's path_initial_model_for_weight_conversion"
        )
    try:
        return msgspec.convert(raw, _Settings)
    except msgspec.ValidationError as error:
        raise ChituError(f"{path} is not supported: {error}") from None


def _module(name: str, pair: dict[str, RawTensor], settings: _Settings) -> LoraModule:
    a, b = pair.get("A"), pair.get("B")
    if not (a and b and len(a.shape) == len(b.shape) == 2 and a.shape[0] == b.shape[1] > 0):
        raise ChituError(f"the adapter's {name} needs a lora_A and a lora_B matrix of one rank")
    try:
        own = [
            v for key, v in settings.alpha_pattern.items() if re.fullmatch(rf"(.*\.)?({key})", name)
        ]
    except re.error as error:
        raise ChituError(f"the adapter's alpha_pattern has a bad pattern: {error}") from None
    alpha, rank = own[0] if own else settings.lora_alpha, a.shape[0]
    return LoraModule(a, b, alpha / (rank**0.5 if settings.use_rslora else rank))


def _digest(files: list[Path]) -> str:
    whole = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()
