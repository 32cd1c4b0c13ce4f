"""Speed with the drafter of these settings and without, in turns.

For example: SmolLM2-1.7B-Instruct infer.drafter=self
"""

import argparse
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
TOPICS = [
    "the tides",
    "inflation",
    "sourdough",
    "chess openings",
    "vaccines",
    "jazz",
    "glaciers",
    "tea",
]
ASKS = ["Explain {} to a child.", "List five facts about {}."]
USERS = [ask.format(topic) for ask in ASKS for topic in TOPICS]
# Each task is some batches of questions, and the tokens of an answer.
TASKS = {
    "copy and edit": ([[f"Rename `totals` to `sums`. Reply with only the code.\n\n{CODE}"]], 128),
    "chat": ([[question] for question in USERS[::5]], 64),
    "16 users": ([USERS], 32),
}


def answer(llm: LLM, questions: list[str], params: SamplingParams) -> tuple[list[list[int]], float]:
    began = time.perf_counter()
    chats = [[{"role": "user", "content": question}] for question in questions]
    results = llm.chat(chats, params, use_tqdm=False)
    return [result.outputs[0].token_ids for result in results], time.perf_counter() - began


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--rounds", type=int, default=2)
    options, rest = parser.parse_known_args(argv)
    config = parse_command_line(rest, "benchmark_drafting.py", __doc__)
    # So that every round reads its prompt, and recalls no earlier answer.
    infer = replace(config.infer, prefix_cache=False)
    plain = replace(infer, mtp_size=1, drafter="auto", mtp_path=None, draft_model=None)
    with (
        LLM(replace(config, infer=infer)) as drafting,
        LLM(replace(config, infer=plain)) as without,
    ):
        for task in options.tasks:
            (batches, tokens), seconds = TASKS[task], {without: 0.0, drafting: 0.0}
            params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
            for turn, questions in enumerate(batches * options.rounds):
                answers = []
                for llm in list(seconds)[:: 1 if turn % 2 else -1]:
                    answers.append(result := answer(llm, questions, params))
                    seconds[llm] += result[1]
                if answers[0][0] != answers[1][0]:
                    sys.exit("drafting changed the answer")
            print(f"{task}: {seconds[without] / seconds[drafting]:.2f} times as fast", flush=True)


if __name__ == "__main__":
    run_command(main, sys.argv[1:])
