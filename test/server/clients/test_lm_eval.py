"""lm-eval scores a model through our server as it does through transformers."""

import pytest

from support.server import SMOLLM, Server

pytestmark = pytest.mark.slow

lm_eval = pytest.importorskip("lm_eval", reason="lm-eval is not installed")

# Model-written. The right choice is the first.
QUESTIONS = [
    ("What is the capital of France?", ["Paris", "Rome", "Madrid", "the port of Marseille"]),
    ("Which animal barks?", ["a dog", "a cat", "a goldfish", "an owl"]),
    ("What is 7 × 8?", ["56", "54", "63", "78"]),
    ("At what temperature does water boil?", ["100 °C", "0 °C", "37 °C", "451 °C"]),
    ("Which character means turtle?", ["龜", "兔", "马", "鱼"]),
    ("Which planet is nearest the Sun?", ["Mercury", "Venus", "Earth", "Neptune"]),
    ("What do bees make?", ["Honey", "Milk", "Silk", "Paper and ink"]),
    ("Which keyword defines a function in Python?", ["def", "func", "fn", "function"]),
]


def evaluate(backend, **model_args):
    """The task's scores, and each choice's log-likelihood and whether it is the greedy one."""
    from datasets import Dataset
    from lm_eval.tasks import TaskManager

    rows = [{"question": question, "choices": choices} for question, choices in QUESTIONS]
    task = {
        "task": "trivia",
        "custom_dataset": lambda **_: {"test": Dataset.from_list(rows)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    run = lm_eval.simple_evaluate(
        backend,
        model_args,
        [task],
        num_fewshot=2,  # makes prompts long enough to hit the prefix cache
        batch_size=4,
        device="cpu",
        bootstrap_iters=0,
        task_manager=TaskManager(include_defaults=False),  # or it reads thousands of task files
    )
    scores = {name: run["results"]["trivia"][f"{name},none"] for name in ("acc", "acc_norm")}
    choices = [choice for sample in run["samples"]["trivia"] for choice in sample["filtered_resps"]]
    return scores, [value for value, _ in choices], [greedy for _, greedy in choices]


def test_local_completions_scores_as_transformers_does():
    with Server(SMOLLM, "dtype=float32", "infer.max_seq_len=512") as server:
        url = f"{server.ready().url}/v1/completions"
        scores, values, greedy = evaluate("local-completions", model=SMOLLM, base_url=url)
    their_scores, their_values, their_greedy = evaluate("hf", pretrained=SMOLLM, dtype="float32")

    assert len(values) == 4 * len(QUESTIONS)
    assert values == pytest.approx(their_values, abs=1e-3)
    assert greedy == their_greedy
    assert scores == their_scores
    assert scores["acc"] > 0.25
