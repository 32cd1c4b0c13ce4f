"""Settings for the sample op."""

import numpy as np

from chitu.ops.types import SAMPLING_ROW

FILTERS = [
    {},
    {"temperature": 0.5},
    {"top_k": 5},
    {"top_p": 0.7},
    {"min_p": 0.2},
    {"temperature": 1.7, "top_k": 12, "top_p": 0.8, "min_p": 0.05},
]


def draws(count, temperature=1.0, top_p=1.0, min_p=0.0, top_k=0):
    keys = np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64)
    return np.array([(key, temperature, top_p, min_p, top_k) for key in keys], SAMPLING_ROW)
