"""Tile sizes, by architecture. They suit 16-bit operands, and fit each one's shared memory."""

from typing import NamedTuple

from chitu.ops.gpu.device import Gpu


class Tile(NamedTuple):
    rows: int
    columns: int  # outputs of a product, or keys of attention
    depth: int  # of a product
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


# Products are named by the rows that a matrix has to multiply, and attention by its part of a step.
TILES = {
    "sm_90": {  # 227 KiB. Its FP8 instructions take no fewer than 64 rows
        "few": Tile(16, 32, 256, 4, 4),
        "some": Tile(64, 64, 128, 4, 4),
        "many": Tile(128, 128, 64, 8, 4),
        "few fp8": Tile(64, 32, 128, 4, 5),
        "some fp8": Tile(64, 64, 128, 4, 4),
        "many fp8": Tile(128, 128, 128, 8, 3),
        "decoding": Tile(16, 64, 0, 4, 3),
        "reading": Tile(128, 64, 0, 8, 3),
        "decoding wide": Tile(16, 64, 0, 8, 2),
        "reading wide": Tile(32, 64, 0, 8, 2),
    },
    "sm_80": {  # 99 KiB, which is all that sm_86, sm_89 and sm_120 have
        "few": Tile(16, 32, 256, 4, 3),
        "some": Tile(64, 64, 64, 4, 4),
        "many": Tile(128, 128, 64, 8, 3),
        "few fp8": Tile(16, 32, 128, 4, 4),
        "some fp8": Tile(64, 64, 128, 4, 3),
        "many fp8": Tile(128, 128, 128, 8, 2),
        "decoding": Tile(16, 64, 0, 4, 2),
        "reading": Tile(128, 32, 0, 8, 3),
        "decoding wide": Tile(16, 32, 0, 8, 2),
        "reading wide": Tile(32, 32, 0, 8, 2),
    },
    "gfx942": {  # 64 KiB, and a warp of 64
        "few": Tile(16, 64, 128, 4, 2),
        "some": Tile(64, 64, 64, 4, 2),
        "many": Tile(128, 128, 64, 8, 2),
        "decoding": Tile(16, 64, 0, 4, 1),
        "reading": Tile(128, 64, 0, 4, 1),
        "decoding wide": Tile(16, 32, 0, 4, 1),
        "reading wide": Tile(32, 32, 0, 4, 1),
    },
}
EXACT = Tile(16, 16, 32, 4, 1)  # for float32, which has no matrix units and is not for speed


def tile_for(card: Gpu, job: str) -> Tile:
    if not card.capability:
        return TILES["gfx942"][job]
    return TILES["sm_90" if card.capability // 10 in (9, 10) else "sm_80"][job]
