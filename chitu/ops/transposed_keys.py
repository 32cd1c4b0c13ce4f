"""The order in which the native kernels keep a page's keys and values.

A product takes one channel of many keys at a time. So for each head, a run of 16 entries of
[key | value] is kept as

    [pairs of the keys' channels][16][2]  and then  [16][the values' channels]

and no key has to be transposed as it is read.
"""

import torch
from torch import Tensor

from chitu.ops.cpu.builds import CHUNK
from chitu.protocol.cache import PagedState

RUN = 16


def can_transpose(state: PagedState, page_size: int, dtype: torch.dtype) -> bool:
    whole = page_size % RUN == 0 and state.shape[-1] % (2 * CHUNK) == 0
    return state.keys_and_values and dtype == torch.bfloat16 and whole


# These two take and give pages of [..., entries, an entry], in any type.


def to_transposed(pages: Tensor) -> Tensor:
    keys, values = pages.view(torch.int32).unflatten(-2, (-1, RUN)).chunk(2, -1)
    runs = torch.cat([keys.mT.flatten(-2), values.flatten(-2)], -1)
    return runs.view(pages.dtype).view(pages.shape)


def from_transposed(pages: Tensor) -> Tensor:
    keys, values = pages.view(torch.int32).unflatten(-2, (-1, RUN)).flatten(-2).chunk(2, -1)
    runs = torch.cat([keys.unflatten(-1, (-1, RUN)).mT, values.unflatten(-1, (RUN, -1))], -1)
    return runs.view(pages.dtype).view(pages.shape)
