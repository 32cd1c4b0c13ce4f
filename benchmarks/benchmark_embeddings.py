"""Embeddings over HTTP, against sentence-transformers and ONNX Runtime in this process.

It needs `pip install sentence-transformers onnxruntime`. Each is timed from texts to vectors, on
all cores. The two libraries get the batch size that was best in a trial, and chitu forms its own
batches. They take turns, so that a change in the machine's speed falls on all.
"""

import argparse
import base64
import http.client
import json
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer

from benchmark_router import serving
from chitu.utils.machine import cpu_budget

MODEL, ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
SHORTEST, LONGEST = 30, 200  # tokens
Vectors = NDArray[np.float32]
Embed = Callable[[list[str], int], Vectors]  # texts, and the batch size


def make_texts(tokenizer: Tokenizer, count: int) -> tuple[list[str], int]:
    """Of words that are one token each. It gives the number of tokens too."""
    rng = random.Random(0)
    words = sorted(word for word in tokenizer.get_vocab() if word.isascii() and word.isalpha())
    texts = [
        " ".join(rng.choices(words, k=rng.randint(SHORTEST, LONGEST) - 2)) for _ in range(count)
    ]
    return texts, sum(len(each.ids) for each in tokenizer.encode_batch(texts))


def by_chitu(connection: http.client.HTTPConnection, texts: list[str], size: int) -> Vectors:
    vectors = []
    for first in range(0, len(texts), size):
        body = {"model": MODEL, "input": texts[first : first + size], "encoding_format": "base64"}
        connection.request(
            "POST", "/v1/embeddings", json.dumps(body), {"Content-Type": "application/json"}
        )
        data = json.loads(connection.getresponse().read())["data"]
        vectors += [np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in data]
    connection.close()  # the server would, while the others have their turns
    return np.stack(vectors)


def by_onnx(session: Any, tokenizer: Tokenizer, texts: list[str], size: int) -> Vectors:
    """Texts of similar length share a batch, as in sentence-transformers."""
    prompts = [each.ids for each in tokenizer.encode_batch(texts)]
    order, batches = np.argsort([len(prompt) for prompt in prompts]), []
    for first in range(0, len(texts), size):
        batch = [prompts[i] for i in order[first : first + size]]
        ids = np.array([prompt + [0] * (len(batch[-1]) - len(prompt)) for prompt in batch])
        mask = (ids > 0).astype(np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        sums = (mask[:, None].astype(np.float32) @ session.run(None, inputs)[0])[:, 0]
        batches.append(sums / np.linalg.norm(sums, axis=1, keepdims=True))
    vectors: Vectors = np.concatenate(batches)[np.argsort(order)]
    return vectors


def timed(embed: Embed, texts: list[str], size: int) -> tuple[float, Vectors]:
    time.sleep(0.1)  # the last one's threads may still be spinning
    began = time.perf_counter()
    vectors = embed(texts, size)
    return time.perf_counter() - began, vectors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32, 64])
    parser.add_argument("--request-size", type=int, default=64, help="texts in an HTTP request")
    args = parser.parse_args()
    cores = cpu_budget().amount
    torch.set_num_threads(cores)
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX, "onnx/model.onnx"), options)
    model = SentenceTransformer(MODEL, device="cpu")
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    texts, tokens = make_texts(tokenizer, args.texts)

    with serving("chitu", "serve", MODEL) as connection:
        engines: dict[str, Embed] = {
            "chitu, over HTTP": partial(by_chitu, connection),
            "sentence-transformers": lambda texts, size: model.encode(texts, batch_size=size),
            "ONNX Runtime": partial(by_onnx, session, tokenizer),
        }
        seconds: dict[str, list[float]] = {name: [] for name in engines}
        sizes, vectors = {"chitu, over HTTP": args.request_size}, {}
        for name, embed in engines.items():
            embed(texts[:8], 8)
            if name not in sizes:
                sizes[name] = min((timed(embed, texts, n)[0], n) for n in args.batch_sizes)[1]
        for _ in range(args.rounds):
            for name, embed in engines.items():
                took, vectors[name] = timed(embed, texts, sizes[name])
                seconds[name].append(took)

    print(f"{len(texts)} texts, {tokens:,} tokens, {cores} cores; medians of {args.rounds} rounds")
    ours = statistics.median(seconds["chitu, over HTTP"])
    for name in engines:
        took = statistics.median(seconds[name])
        cosine = (vectors[name] * vectors["sentence-transformers"]).sum(1).min()
        print(
            f"{name:22} batches of {sizes[name]:3}: {len(texts) / took:6.1f} texts/s, "
            f"{tokens / took:7,.0f} tokens/s; chitu is {took / ours:.2f} times as fast; "
            f"least cosine {cosine:.5f}"
        )


if __name__ == "__main__":
    main()
