"""The longest gap between a user's tokens while a running server reads another user's image.

chitu serve HuggingFaceTB/SmolVLM-256M-Instruct
python benchmarks/benchmark_image_gap.py
"""

import argparse
import base64
import os
import time
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from itertools import pairwise
from statistics import median
from typing import Any

from openai import OpenAI
from PIL import Image


def messages_with_noise(width: int, height: int) -> list[Any]:
    """No two have the same pixels, so none is a cache hit."""
    image = Image.frombytes("RGB", (width, height), os.urandom(3 * width * height))
    image.save(file := BytesIO(), "JPEG")
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    question = {"type": "text", "text": "What is in this picture?"}
    picture = {"type": "image_url", "image_url": {"url": url}}
    return [{"role": "user", "content": [picture, question]}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:21002/v1")
    parser.add_argument("--size", type=int, nargs=2, default=[2048, 512], metavar=("W", "H"))
    args = parser.parse_args()
    client = OpenAI(base_url=args.url, api_key="none", max_retries=0)

    def read_image() -> float:
        messages, began = messages_with_noise(*args.size), time.perf_counter()
        client.chat.completions.create(model="any", messages=messages, max_tokens=1)
        return time.perf_counter() - began

    # This starts the process that resizes images, and runs no tower.
    warming = {"model": "any", "messages": messages_with_noise(*args.size)}
    client.post(args.url.removesuffix("/v1") + "/tokenize", cast_to=object, body=warming)
    print(f"alone, the image takes {read_image():.1f} s")

    options = {"ignore_eos": True}
    stream = client.completions.create(
        model="any", prompt="Once upon a time", max_tokens=4000, stream=True, extra_body=options
    )
    with stream, ThreadPoolExecutor(1) as thread:
        next(stream)
        times, reading = [time.perf_counter()], thread.submit(read_image)
        for _ in stream:
            times.append(time.perf_counter())
            if reading.done():
                break
    gaps = [after - before for before, after in pairwise(times)]
    print(f"beside a decoding user, it takes {reading.result():.1f} s")
    print(f"that user's {len(gaps)} gaps: median {median(gaps):.2f} s, longest {max(gaps):.2f} s")


if __name__ == "__main__":
    main()
