"""One user's speed with the drafter of these settings and without, in turns.

For example: models=SmolLM2-1.7B-Instruct infer.drafter=ngram infer.mtp_size=8
"""

import statistics
import sys
import time
from dataclasses import replace

from chitu import LLM, SamplingParams
from chitu.compat.command_line import parse_command_line
from chitu.utils.processes import run_command

CODE = '''def summarise(orders):
    """Totals for each customer, with the largest first."""
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        amount = order["price"] * order["quantity"]
        if order.get("discount"):
            amount *= 1 - order["discount"]
        totals[order["customer"]] = totals.get(order["customer"], 0) + amount
    ranked = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    return [(customer, round(total, 2)) for customer, total in ranked]
'''
TASKS = {
    "copy and edit": [
        f"Rename the variable `totals` to `sums`. Reply with only the code.\n\n{CODE}"
    ],
    "chat": [
        "Why is the sky blue?",
        "Suggest a plan for a weekend in Lisbon.",
        "What is inflation?",
    ],
}
ROUNDS = 3


def answer(llm: LLM, question: str, max_tokens: int) -> tuple[list[int], float]:
    began = time.perf_counter()
    params = SamplingParams(temperature=0, max_tokens=max_tokens)
    [result] = llm.chat([{"role": "user", "content": question}], params)
    return result.outputs[0].token_ids, time.perf_counter() - began


def main(argv: list[str]) -> None:
    config = parse_command_line(argv, "benchmark_drafting.py", __doc__)
    infer = replace(config.infer, prefix_cache=False)  # so that every round reads its prompt
    plain = replace(config, infer=replace(infer, mtp_size=1, mtp_path=None))
    with LLM(plain) as without, LLM(replace(config, infer=infer)) as drafting:
        for task, questions in TASKS.items():
            gains = []
            for question in questions * ROUNDS:
                limit = 256 // len(questions)
                (tokens, slow), (same, fast) = (
                    answer(llm, question, limit) for llm in (without, drafting)
                )
                if tokens != same:
                    sys.exit("drafting changed the answer")
                gains.append(slow / fast)
            spread = f"{min(gains):.2f} to {max(gains):.2f}"
            print(f"{task}: {statistics.median(gains):.2f} times as fast ({spread})")


if __name__ == "__main__":
    run_command(main, sys.argv[1:])
