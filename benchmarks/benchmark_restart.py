"""The time to a long prompt's first token when it is computed, and from disk after a restart."""

import argparse
import os
import random
import tempfile
import time
from pathlib import Path

from chitu import LLM, SamplingParams


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=8000)
    args = parser.parse_args()
    prompt = {"prompt_token_ids": random.Random(0).choices(range(256), k=args.tokens)}
    params, answers = SamplingParams(max_tokens=1, temperature=0, logprobs=20), []
    with tempfile.TemporaryDirectory(dir=".") as folder:  # /tmp may be in memory
        for name in ("computed", "after a restart"):
            with LLM(args.model, prefix_cache_dir=folder) as llm:
                began = time.perf_counter()
                [result] = llm.generate(prompt, params, use_tqdm=False)
                seconds = time.perf_counter() - began
            answers.append(result.outputs)
            print(
                f"{name}: {seconds:.2f} s, with {result.num_cached_tokens:,} tokens cached, "
                f"leaving {drop_from_memory(Path(folder)) / 2**30:.2f} GiB on disk"
            )
    if answers[0] != answers[1]:
        raise SystemExit("the answers differ")
    print("the token and its 20 logprobs have the same bits")


def drop_from_memory(folder: Path) -> int:
    """Makes the next reads come from the disk. Gives the files' size."""
    files = list(filter(Path.is_file, folder.rglob("*")))
    os.sync()
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return sum(path.stat().st_size for path in files)


if __name__ == "__main__":
    main()
