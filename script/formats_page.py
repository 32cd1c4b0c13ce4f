"""Prints docs/formats.md: python script/formats_page.py > docs/formats.md"""

from collections.abc import Iterable
from itertools import groupby

from chitu.cluster.recipes import INPUTS
from chitu.compat.flags import ALIASES, FLAGS, Effect, Flag, always, becomes, refused
from chitu.config.rules import FOREIGN, spell

PIPELINE = "scheduler.pp_config"
LEGACY = {
    "infer.do_load": "debug.skip_model_load",
    "infer.soft_fp8": "infer.raise_lower_bit_float_to",
    f"{PIPELINE}.prefill_num_tasks*": f"{PIPELINE}.pp_micro_batch_size_prefill",
    f"{PIPELINE}.*decode_num_tasks*": f"{PIPELINE}.pp_micro_batch_size_decode",
}
# Keys of serve_config.yaml, or values of them, that are not simply honoured.
KEYS: dict[str, Effect] = {
    **{f"{k}={spell(v)}": refused(f"it needs {what}") for (k, v), (what, _) in FOREIGN.items()},
    **{old: becomes({new: "{}"}, "a legacy key") for old, new in LEGACY.items()},
    "infer.moe.*_token_dispatcher=deepep-*": becomes({}, "chitu's own all-to-all"),
    "dp_config.router.prefill_schedulers.batching_strategy": always("`varlen`"),
    "dp_config.router.decode_schedulers.scheduling_strategy": always("`immediate`"),
}

INTRODUCTION = """\
# Operators' formats

<!-- Made by `python script/formats_page.py` from chitu/compat/flags.py. -->

chitu takes [vLLM's](vllm.md) and SGLang's flags, a [`serve_config.yaml`](configuration.md), a
[`models.yaml` of recipes](clusters.md#recipes) and a
[serverless worker's variables](clusters.md#the-environment-driven-worker). Every name in them is
**honoured**; **translated** to chitu's equivalent, with a line in the log; **always so**, as chitu
has only the better way; or **refused**, with what to use instead. Any other is an error.

## Flags, fields and variables

`page_size` is the flag `--page-size` of any command that takes a model, the argument `page_size` of
`LLM`, and a recipe's field `page_size`. A name in capitals is also a variable of `chitu worker`.
Other names for the same thing follow the first. A switch is turned off by `--no-`, as in
`--no-enable-prefix-caching`.
"""


def page() -> str:
    flags = [row for name, flag in FLAGS.items() for row in _rows(name, flag)]
    inputs = [(f"`{n}`", spell(default), meaning) for n, (default, meaning) in INPUTS.items()]
    keys = [(f"`{key}`", effect.verdict, _meaning(effect)) for key, effect in KEYS.items()]
    return "\n".join(
        [
            INTRODUCTION,
            _table(("name", "value", "", "here"), flags),
            "## A recipe's inputs\n\nEach is a variable, or an option as in `--decode-tp-size`.\n",
            _table(("name", "default", ""), inputs),
            "## Keys of serve_config.yaml\n\nAll are honoured but these.\n",
            _table(("key", "", "here"), keys),
        ]
    )


def _rows(name: str, flag: Flag) -> list[tuple[str, ...]]:
    cases = [(f"`{v}`", e) for v, e in flag.choices.items() if e != Effect("honoured")]
    if flag.effect:
        cases.append(("any other" if cases else "", flag.effect))
    rows = [
        (", ".join(value for value, _ in alike), effect.verdict, _meaning(effect))
        for effect, alike in groupby(cases, lambda case: case[1])
    ]
    names = (name.upper() if flag.variable else name, *ALIASES.get(name, ()))
    label = ", ".join(f"`{each}`" for each in names)
    return [("" if number else label, *row) for number, row in enumerate(rows)]


def _meaning(effect: Effect) -> str:
    shown = {key: value for key, value in effect.sets.items() if not key.startswith("@")}
    parts = [f"`{key}`" if v == "{}" else f"`{key}={spell(v)}`" for key, v in shown.items()]
    return "; ".join(filter(None, [", ".join(parts).replace("{}", "…"), effect.note]))


def _table(head: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [head, ("---",) * len(head), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


if __name__ == "__main__":
    print(page(), end="")
