"""Requests of every kind for a soak, and what each reply must be like."""

import asyncio
import json
import random
import time
from collections import Counter
from typing import Any

from harness.wire import Endpoint, Reply
from harness.workload import WORDS, words

Json = dict[str, Any]

CACHE_TOKENS = 1024  # two long prompts don't fit, and the cache is soon touched throughout
LONG = range(300, 600)
BAD: list[Json] = [
    {"max_tokens": -1},
    {"max_tokens": "many"},
    {"temperature": "warm"},
    {"n": 0},
    {"stop_token_ids": [10**9]},
    {"structured_outputs": {"regex": "(unclosed"}},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "absent"}}}},
]


class Traffic:
    def __init__(self, endpoint: Endpoint, rng: random.Random, patience: float) -> None:
        self._endpoint, self._rng, self._patience = endpoint, rng, patience
        self._prefixes = [words(rng, 24) for _ in range(4)]

    async def run(self, users: int, seconds: float) -> Counter[str]:
        """How many were "finished", "refused" as they should be, "hung up", or each error."""
        outcomes, end = Counter[str](), time.monotonic() + seconds

        async def user() -> None:
            while time.monotonic() < end:
                outcome = await self._request()
                outcomes[outcome] += 1

        await asyncio.gather(*(user() for _ in range(users)))
        return outcomes

    async def _request(self) -> str:
        rng, body = self._rng, self._prompt()
        body |= self._options()
        if bad := rng.random() < 0.08:
            body |= rng.choice(BAD)
        # From before it is read to deep in its reply, whether the model is quick or slow.
        hang_up = 10 ** rng.uniform(-3, 0.5) if rng.random() < 0.3 else None
        route = "chat/completions" if "messages" in body else "completions"
        try:
            async with asyncio.timeout(hang_up or self._patience):
                reply = await self._endpoint.exchange(route, body)
            if reply.status != (400 if bad else 200):
                return f"a {'bad' if bad else 'good'} request got {reply.refusal}"
            return "refused" if bad else verdict(body, reply)
        except TimeoutError:
            return "hung up" if hang_up else "no reply"
        except (OSError, ValueError, LookupError) as error:
            return repr(error)

    def _prompt(self) -> Json:
        rng = self._rng
        if rng.random() < 0.08:
            return {"prompt": rng.choices(range(2, 256), k=rng.choice(LONG))}
        text = f"{rng.choice([*self._prefixes, '', ''])} {words(rng, rng.randint(1, 16))}"
        if rng.random() < 0.5:
            return {"prompt": text} | ({"logprobs": 3} if rng.random() < 0.2 else {})
        scored = {"logprobs": True, "top_logprobs": 3} if rng.random() < 0.2 else {}
        return {"messages": [{"role": "user", "content": text}], **scored}

    def _options(self) -> Json:
        rng = self._rng
        options: Json = {"max_tokens": rng.randint(1, 64), "stream": rng.random() < 0.5}
        options |= {"n": rng.choice([1, 1, 1, 1, 2, 3]), "temperature": rng.choice([0, 0.7, 1.2])}
        options |= rng.choice(
            [{}, {"top_p": 0.9}, {"top_k": 20, "seed": 7}, {"min_p": 0.1, "presence_penalty": 1}]
        )
        schema = _schema(rng.choice(["city", f"{rng.choice(WORDS)}_{rng.getrandbits(32):x}"]))
        return options | rng.choice(
            [
                {},
                {"ignore_eos": True},
                {"stop": [".", " the", "e "]},
                {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
            ]
        )


def _schema(key: str) -> Json:
    properties = {key: {"type": "string", "maxLength": 8}, "sure": {"type": "boolean"}}
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def verdict(body: Json, reply: Reply) -> str:
    parts = [data for _, data in reply.events()] if body["stream"] else [reply.body, b"[DONE]"]
    if parts[-1:] != [b"[DONE]"]:
        return "cut short"
    texts, finishes, scored = [""] * body["n"], {}, set()
    for chunk in map(json.loads, parts[:-1]):
        if "error" in chunk:
            return str(chunk["error"]["message"])
        for choice in chunk["choices"]:
            index, message = choice["index"], choice.get("delta") or choice.get("message")
            texts[index] += (message["content"] or "") if message else choice["text"]
            finishes[index] = choice["finish_reason"]
            if choice["logprobs"]:
                scored.add(index)
    for index, text in enumerate(texts):
        if finishes.get(index) not in ("stop", "length"):
            return "a choice did not finish"
        if any(stop in text for stop in body.get("stop", ())):
            return "a stop string leaked"
        if text and ("logprobs" in body) != (index in scored):
            return "logprobs were not as asked"
        if "response_format" in body and finishes[index] == "stop":
            wanted = body["response_format"]["json_schema"]["schema"]["required"]
            if list(json.loads(text)) != wanted:
                return "a reply broke its schema"
    return "finished"
