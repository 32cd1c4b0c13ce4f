"""What config.json says of a quantised checkpoint."""

import re
from typing import Any, Literal

import msgspec

from chitu.config.schema import Quant
from chitu.errors import ChituError

Method = Literal["fp8", "fbgemm_fp8", "compressed-tensors", "quark", "awq", "gptq", "bitsandbytes"]


class Scheme(msgspec.Struct, frozen=True):
    quant_method: Method | None = None
    weight_block_size: tuple[int, int] | None = None
    bits: Literal[4] = 4
    group_size: int = 128
    version: Literal["gemm", "GEMM"] = "gemm"
    checkpoint_format: Literal["gptq", "gptq_v2"] = "gptq"
    global_quant_config: dict[str, Any] = {}
    exclude: list[str] = []
    expert_dtype: str | None = None

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Scheme":
        given = config.get("quantization_config") or {}
        try:
            fields = {k: v for k, v in msgspec.convert(given, dict).items() if v is not None}
            if fields.get("quant_method") != "awq":
                fields.pop("version", None)  # the others mean their own release by it
            if fields.get("quant_method") == "gptq" and "format" in fields:
                fields.setdefault("checkpoint_format", fields["format"])  # its newer name
            if fields and config.get("expert_dtype"):
                fields["expert_dtype"] = config["expert_dtype"]
            return msgspec.convert({"quant_method": "none"} | fields if fields else {}, cls)
        except msgspec.ValidationError as error:
            raise ChituError(
                f"config.json's quantization_config is not supported: {error}"
            ) from None

    @property
    def quant(self) -> Quant | None:
        """The nearest of our own formats."""
        if self.quant_method in ("awq", "gptq", "bitsandbytes"):
            return "int4"
        if self.global_quant_config.get("weight", {}).get("dtype") == "fp4":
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
