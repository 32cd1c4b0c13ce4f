"""What config.json says of a quantised checkpoint."""

import re
from pathlib import Path
from typing import Any, Literal

import msgspec

from chitu.checkpoint.hf import QUANTISATION_FILES, read_architecture, read_json
from chitu.config.schema import Quant
from chitu.errors import ChituError
from chitu.weights.methods import readable_fields, unreadable

Method = Literal["fp8", "fbgemm_fp8", "compressed-tensors", "quark", "awq", "gptq", "bitsandbytes"]


class QuantConfig(msgspec.Struct, frozen=True):
    quant_method: Method | None = None
    weight_block_size: tuple[int, int] | None = None
    group_size: int = 128
    checkpoint_format: Literal["gptq", "gptq_v2"] = "gptq"
    fp4: bool = False  # most of its matrices are MXFP4
    exclude: list[str] = []
    expert_dtype: str | None = None

    @classmethod
    def of(cls, config: dict[str, Any]) -> "QuantConfig":
        given = config.get("quantization_config") or config.get("compression_config")
        if not given and config.get("quantization"):
            raise unreadable("MLX's format, or another that `quantization` describes")
        try:
            fields = {k: v for k, v in msgspec.convert(given or {}, dict).items() if v is not None}
            if not fields:
                return cls()
            if config.get("expert_dtype"):
                fields["expert_dtype"] = config["expert_dtype"]
            return msgspec.convert(readable_fields(fields), cls)
        except msgspec.ValidationError as error:
            raise ChituError(
                f"config.json's quantization_config is not supported: {error}"
            ) from None

    @property
    def quant(self) -> Quant | None:
        """The nearest of our own formats."""
        if self.quant_method in ("awq", "gptq", "bitsandbytes"):
            return "int4"
        if self.fp4:
            return "mxfp4"
        return "fp8" if self.quant_method else None

    def group(self, inputs: int) -> int | None:
        """How many of a row's inputs share a scale, where the config says."""
        if self.quant_method not in ("awq", "gptq"):
            return None
        return self.group_size if self.group_size > 0 else inputs

    def expected(self, name: str) -> Quant | None:
        """A projection's likely format: good for sizing before a download, and for miniatures."""
        module = name.removesuffix(".weight")
        for entry in self.exclude:
            if re.match(entry[3:], module) if entry.startswith("re:") else entry == module:
                return None
        return "mxfp4" if self.expert_dtype == "fp4" and ".experts." in name else self.quant


def check_readable(folder: Path) -> None:
    """From a checkpoint's small files alone, so that no weights are downloaded in vain."""
    if QuantConfig.of(read_architecture(folder)).quant_method:
        return
    for name, method in QUANTISATION_FILES.items():
        if not (folder / name).is_file():
            continue
        given = read_json(folder / name)
        if method == "modelopt":
            settings = given.get("quantization")
            algorithm = (settings if isinstance(settings, dict) else given).get("quant_algo")
            if algorithm not in (None, "FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
                raise unreadable(f"ModelOpt's {algorithm}")
        # Without a scheme, packed integers are read as GPTQ with its usual settings.
        elif QuantConfig.of(
            {"quantization_config": {"quant_method": method} | given}
        ) != QuantConfig("gptq"):
            raise ChituError(
                f"{folder} has its {method} settings in {name}: chitu reads them only from "
                "config.json's quantization_config, as transformers writes it"
            )
