"""What a server is asked. The client has no tokenizer, so its lengths are estimates."""

import random
from collections.abc import Iterator
from itertools import cycle
from typing import Any, Literal

from msgspec import Struct

from chitu.errors import ChituError
from harness.sharegpt import Dialogue, read_dialogues

# After a space, each is one token in the usual vocabularies.
WORDS = """
    time year people way day man thing woman life child world school state family student group
    country problem hand part place case week company system program question work number night
    point home water room mother area money story fact month lot right study book eye job word
    business issue side kind head house service friend father power hour game line end member law
    car city name team minute idea body back face level office door health person art war history
    party result change morning reason girl guy moment air teacher force food music market sense
    plan class field paper road voice light town tree table star fire river ground
""".split()  # noqa: SIM905
FRESH_WORDS = 4
CHARACTERS_A_TOKEN = 4


def words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(WORDS, k=count))


class Workload(Struct, frozen=True, kw_only=True):
    api: Literal["completions", "chat"]
    dataset: str | None  # a ShareGPT file; None is random words
    input_len: int
    output_len: int
    shortest: float  # of random lengths, as a share of those two
    stop_with_eos: bool
    extra_body: dict[str, Any]
    seed: int


class Requests:
    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.route = "chat/completions" if workload.api == "chat" else "completions"
        self._dialogues = _fitting(workload.dataset, workload) if workload.dataset else []

    def bodies(self, model: str) -> Iterator[dict[str, Any]]:
        """The same each time, but for their first words, which keep any prefix cache out of it."""
        workload, unseeded = self.workload, random.Random()
        for text, fresh, tokens in self._from_file() if self._dialogues else self._random():
            prompt = f"{words(unseeded, fresh)} {text}".rstrip()
            body: dict[str, Any] = {"model": model, "max_tokens": tokens, "temperature": 0}
            body |= {"stream": True, "stream_options": {"include_usage": True}}
            if workload.api == "chat":
                body["messages"] = [{"role": "user", "content": prompt}]
            else:
                body["prompt"] = prompt
            if not workload.stop_with_eos:
                body["ignore_eos"] = True
            yield body | workload.extra_body

    def _random(self) -> Iterator[tuple[str, int, int]]:
        workload, rng = self.workload, random.Random(self.workload.seed)
        while True:
            inputs, outputs = (
                rng.randint(max(round(workload.shortest * most), 1), most)
                for most in (workload.input_len, workload.output_len)
            )
            fresh = min(inputs, FRESH_WORDS)
            yield words(rng, inputs - fresh), fresh, outputs

    def _from_file(self) -> Iterator[tuple[str, int, int]]:
        for each in cycle(self._dialogues):
            yield each.question, FRESH_WORDS, min(_tokens(each.reply), self.workload.output_len)


def _fitting(path: str, workload: Workload) -> list[Dialogue]:
    dialogues = read_dialogues(path, workload.seed)
    if fitting := [each for each in dialogues if _tokens(each.question) <= workload.input_len]:
        return fitting
    least = min(_tokens(each.question) for each in dialogues)
    raise ChituError(f"--input-len rules out all of {path}: its shortest prompt needs {least}")


def _tokens(text: str) -> int:
    return -(-len(text) // CHARACTERS_A_TOKEN)
