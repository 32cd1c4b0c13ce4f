"""Values from NumPy, pandas and torch, as the Python ones that can be checked and sent."""

from collections.abc import Mapping
from typing import Any


def plain(value: Any) -> Any:
    if type(value) in (str, int, float):
        return value
    if hasattr(value, "tolist"):  # their scalars have it too
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value
