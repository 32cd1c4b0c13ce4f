"""The progress bar of the LLM class."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from chitu.client.generation import Generation
from chitu.text.events import Event

UseTqdm = bool | Callable[..., Any] | None


@contextmanager
def progress(generation: Generation, use_tqdm: UseTqdm) -> Iterator[Callable[[Event], None]]:
    """Gives what to call as each choice ends. None shows a bar on a terminal, while it lasts."""
    if not (use_tqdm or (use_tqdm is None and sys.stderr and sys.stderr.isatty())):
        yield lambda _: None
        return
    from tqdm import tqdm

    make = use_tqdm if callable(use_tqdm) else tqdm
    passing = {"leave": False} if use_tqdm is None else {}
    ended: Counter[int] = Counter()
    with closing(make(total=len(generation.jobs), desc="Prompts", **passing)) as bar:

        def count(event: Event) -> None:
            job = generation.job_of(event)
            ended[id(job)] += 1
            if ended[id(job)] == job.params.n:
                bar.update(1)

        yield count
