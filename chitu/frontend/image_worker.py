"""The program that decodes images and has transformers resize them, for `images`.

Its standard input is a socket. It is sent a Setup and answers with any error; then it is sent one
file's bytes at a time, and answers with Resized or an error. It ends when the socket closes.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from io import BytesIO
from multiprocessing.connection import Connection
from typing import Any

from msgspec import Struct, msgpack

from chitu.protocol.messages import ImageSpec

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_CLASSES = {"gemma3": "Gemma3", "idefics3": "Idefics3", "qwen2_vl": "Qwen2VL"}


class Setup(Struct, frozen=True):
    spec: ImageSpec
    settings: dict[str, Any]  # the checkpoint's, for its image processor
    max_pixels: int


class Resized(Struct, frozen=True):
    """An image as the tower takes it, in one piece or in tiles. See messages.Image."""

    tiles: list[bytes]
    height: int  # of each
    width: int
    levels: bytes
    rows: int = 0  # of Idefics3's tiles, after which comes the whole image
    columns: int = 0


def main() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers starts sooner without it
    parent = Connection(0)
    try:
        resize = _resizer(msgpack.decode(parent.recv_bytes(), type=Setup))
    except Exception as error:  # the libraries have no narrower type
        parent.send_bytes(msgpack.encode(_reason(error)))
        return
    answer: Resized | str = ""
    while True:
        try:
            parent.send_bytes(msgpack.encode(answer))
            data = parent.recv_bytes()
        except (EOFError, OSError):
            return
        try:
            answer = resize(data)
        except Exception as error:
            answer = f"can't be used: {_reason(error)}"


def _resizer(setup: Setup) -> Callable[[bytes], Resized | str]:
    import numpy as np  # the server imports this module too, and needs neither
    from PIL import Image, ImageOps, UnidentifiedImageError

    Image.MAX_IMAGE_PIXELS = None  # the server has a limit of its own
    spec, name = setup.spec, setup.spec.processor
    module = import_module(f"transformers.models.{name}.image_processing_pil_{name}")
    given = {key: value for key, value in setup.settings.items() if value is not None}
    processor = getattr(module, f"{_CLASSES[name]}ImageProcessorPil").from_dict(given)
    # Pixels travel as bytes, and the engine looks up what the processor would have made of them.
    ramp = np.tile(np.arange(256, dtype=np.uint8), (3, 2, 1))
    if processor.do_rescale:
        ramp = processor.rescale(ramp, processor.rescale_factor)
    if processor.do_normalize:
        ramp = processor.normalize(ramp, processor.image_mean, processor.image_std)
    levels = ramp[:, 0].astype(np.float32).tobytes()
    options: dict[str, Any] = {"do_rescale": False, "do_normalize": False, "do_convert_rgb": True}
    if name == "idefics3":
        options["return_row_col_info"] = True
    if name == "qwen2_vl":
        most = min(processor.size["longest_edge"], spec.max_tokens * spec.cell**2)
        least = min(processor.size["shortest_edge"], most)
        options["size"] = {"shortest_edge": least, "longest_edge": most}

    def resize(data: bytes) -> Resized | str:
        try:
            image = Image.open(BytesIO(data), formats=_FORMATS)  # it reads only the header
        except UnidentifiedImageError:
            return "is not a PNG, JPEG, WebP or GIF file"
        if image.width * image.height > setup.max_pixels:
            size = f"{image.width} × {image.height}"
            return f"has {size} pixels, and serve.max_image_pixels is {setup.max_pixels}"
        upright = ImageOps.exif_transpose(image)
        if upright.mode in ("I", "I;16"):  # 16-bit grey, which the processor would clip to white
            upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
        made = processor(upright, **options)
        tiles, grid = np.asarray(made["pixel_values"]).astype(np.uint8), [0, 0]
        if name == "idefics3":
            tiles, grid = tiles[0], [int(made[key][0][0]) for key in ("rows", "cols")]
        if name == "qwen2_vl":  # from patches back to a picture
            size, merge = processor.patch_size, processor.merge_size
            _, rows, columns = made["image_grid_thw"][0]
            tiles = tiles.reshape(rows // merge, columns // merge, merge, merge, 3, -1, size, size)
            tiles = tiles[..., 0, :, :].transpose(4, 0, 2, 5, 1, 3, 6)
            tiles = tiles.reshape(1, 3, rows * size, columns * size)
        _, _, height, width = tiles.shape
        return Resized([tile.tobytes() for tile in tiles], height, width, levels, *grid)

    return resize


def _reason(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".") or repr(error)


if __name__ == "__main__":
    main()
