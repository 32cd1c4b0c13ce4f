"""Routers and workers as real processes."""

import json

from chitu.protocol.messages import Sampling
from support.engine import WHOLE, LocalEngine, request
from support.server import Server, wait_until

PD = "dp_config.router.pd_disaggregation"


def cluster(checkpoint, *arguments, **options):
    return Server(checkpoint, *arguments, command=("chitu", "cluster"), **options)


def workers(router):
    return router.http.get("/workers").json()


def wait_for_health(router, *expected):
    wait_until(lambda: [each["healthy"] for each in workers(router)] == list(map(bool, expected)))


def body(prompt, max_tokens, seed):
    how = {"temperature": 0.9, "top_p": 0.95, "frequency_penalty": 0.3, "seed": seed}
    wanted = {"ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    return {"prompt": list(prompt), "max_tokens": max_tokens} | how | wanted


def expected(model, bodies, vocabulary=WHOLE, **settings):
    """The tokens and logprobs of one engine."""
    names = ("temperature", "top_p", "frequency_penalty", "seed")
    requests = [
        request(b["prompt"], b["max_tokens"], Sampling(**{n: b[n] for n in names}), logprobs=0)
        for b in bodies
    ]
    outputs = LocalEngine(model, vocabulary, **settings).run(*requests)
    return [(each.tokens, [entry.value for entry in each.logprobs]) for each in outputs]


def stream(router, asked, on_chunk=lambda _: None):
    """The tokens and logprobs; or the message of an error."""
    tokens, logprobs = [], []
    with router.http.stream("POST", "/v1/completions", json=asked | {"stream": True}) as reply:
        if reply.status_code != 200:
            return json.loads(reply.read())["error"]["message"]
        for line in reply.iter_lines():
            if not line.startswith("data: {"):
                continue
            if "error" in (chunk := json.loads(line[6:])):
                return chunk["error"]["message"]
            [choice] = chunk["choices"]
            tokens += choice["token_ids"]
            logprobs += choice["logprobs"]["token_logprobs"]
            on_chunk(len(tokens))
    return tokens, logprobs
