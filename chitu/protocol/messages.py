"""The messages between processes, as msgpack over ZeroMQ.

The front end binds an address and starts rank 0, `python -m chitu.engine`. Every rank's
standard input is a socket to its launcher, which sends LaunchArgs as a line of JSON. Whichever of
the two exits first sends its error, if it has one, and closes the socket; the other then exits too.

    engine: MemoryNeeds               only where a server has several models
    front:  MemoryGrant               when it is this model's turn to load
    engine: Fits                      and the front starts the node's other ranks
    front:  Vocabulary                while the engine loads weights
    engine: Ready
    front:  Submit | Abort | Flush    engine: a Report after every step, and after any commands

A router and a worker exchange these:

    router → the worker's port      Hello, which begins a session; then Order, at least once a beat
    worker → router.token_port      Welcome; then Outputs, at least once a beat
    worker → router.stats_port      Stats

Order and Outputs messages are numbered. Silence or a gap ends the session at either end: the worker
drops all its requests, and the router sends them elsewhere.
"""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, field

ANONYMOUS = "anonymous"  # the owner of all that is sent with no known API key
TEXT_ONLY = "it reads only text"

Task = Literal["generate", "embed", "score"]


class Sampling(Struct, frozen=True, kw_only=True):
    """How tokens are chosen. The front has checked every value: the engine trusts them."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all; at most the vocabulary
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # over prompt and output
    presence_penalty: float = 0.0  # over the output
    frequency_penalty: float = 0.0  # over the output
    logit_bias: dict[int, float] = field(default_factory=dict)
    allowed_tokens: tuple[int, ...] = ()  # if there are any, no other is sampled
    bad_words: tuple[tuple[int, ...], ...] = ()  # runs of tokens that the output never has
    seed: int = 0  # 0 <= seed < 2**64; noise is keyed by (seed, choice, position)
    choice: int = 0


class ReasoningBudget(Struct, frozen=True, kw_only=True):
    """When a reply's reasoning is closed for it. Tags are text, with its white space left out."""

    tokens: int  # of reasoning, after which the output goes on with `closing`
    closing: tuple[int, ...]
    opening: bytes  # a reply that begins otherwise has no reasoning; empty if the prompt opens it
    ends: tuple[bytes, ...]  # with which the model ends it
    # The text of each token that may be part of a tag or of a character, or that has none.
    texts: dict[int, bytes]


class KVHandle(Struct, frozen=True):
    """Where to fetch a prompt's KV from: the ranks of the prefill worker that computed it."""

    request_id: int  # its id on that worker
    positions: int
    addresses: list[tuple[str, int]]  # each rank's host and port


class Adapter(Struct, frozen=True):
    """A LoRA adapter. Ranks read it when a request needs it, and refuse one that has changed."""

    path: str  # of its folder
    digest: str  # of its files. It must be among the extra_keys of its requests


class Pooling(Struct, frozen=True, kw_only=True):
    """For a model that gives one vector or score for a prompt, and no tokens."""

    skip: int = 0  # leading tokens that the model sees, and a mean leaves out
    second: int = 0  # where the second text of a pair begins, for segment ids; 0 if there is none


class ImageSpec(Struct, frozen=True, kw_only=True):
    """What a model's vision tower takes."""

    processor: Literal["gemma3", "idefics3", "qwen2_vl"]  # as transformers names it
    token: int  # that holds the place of each of an image's embeddings
    cell: int  # a token stands for a square of this many pixels a side
    side: int = 0  # in pixels, if it takes only squares of one size
    max_tokens: int  # of an Image
    bidirectional: bool = False  # in the language model, an image's tokens all see each other


class Image(Struct, frozen=True, kw_only=True):
    """One input of the tower, a resized picture or a tile of one, and its run of tokens."""

    start: int  # in the prompt
    length: int
    digest: bytes  # of the four fields below
    height: int
    width: int
    pixels: bytes  # uint8 [3, height, width]
    levels: bytes  # float32 [3, 256]: each channel's values, once they are normalised
    bidirectional: bool = False  # as in ImageSpec

    @property
    def end(self) -> int:
        return self.start + self.length


class Request(Struct, frozen=True, kw_only=True):
    """One sequence to extend: 1 <= len(prompt) <= Ready.max_seq_len - max_tokens."""

    id: int  # never reused on one connection
    prompt: list[int]
    max_tokens: int  # 0 only scores the prompt
    min_tokens: int = 0  # stop tokens can't be sampled before this many
    stop_tokens: frozenset[int] = frozenset()  # holds the EOS ids unless they are ignored
    sampling: Sampling = Sampling()
    logprobs: int | None = None  # alternatives to list beside each new token; None: no logprobs
    prompt_logprobs: int | None = None  # the same for prompt[1:]
    priority: int = 1  # higher goes first
    # In llguidance's form, and valid. It binds the whole output, and ends it with an EOS token,
    # so stop_tokens must hold Vocabulary.eos.
    grammar: str | None = None
    reasoning_budget: ReasoningBudget | None = None
    # Its owner, and then whatever else two requests must have in common to share cached pages.
    extra_keys: tuple[str, ...] = (ANONYMOUS,)
    adapter: Adapter | None = None  # only if Ready.lora_slots
    pooling: Pooling | None = None  # just if Ready.task is not generate. max_tokens is then 0
    images: tuple[Image, ...] = ()  # in order, and only if Ready.images
    # Set by a router.
    generated: list[int] = field(
        default_factory=list
    )  # by another worker; max_tokens includes them
    keeps_kv: bool = False  # at max_tokens it returns a KVHandle, and holds the KV until aborted
    kv_handle: KVHandle | None = None  # of all its tokens but the last


class TokenLogprob(Struct, frozen=True, array_like=True):
    """The model's own log-probabilities, before penalties and temperature."""

    value: float
    top: list[tuple[int, float]]  # (token, value), best first
    rank: int | None = None  # from 1, for a prompt's token


class Output(Struct, kw_only=True, omit_defaults=True, gc=False):
    """What a request gained in a step. A stop token is included as its last token."""

    id: int
    tokens: Sequence[int] = ()
    logprobs: Sequence[TokenLogprob] = ()  # one per token, if asked for
    prompt_logprobs: Sequence[TokenLogprob] = ()  # whole, in the first Output
    cached_tokens: int = 0  # prompt tokens that were not computed; in the first Output
    accepted_drafts: int = 0  # of its tokens, from the first. Those that a grammar forced count
    queued: float | None = None  # seconds before its first step; in the first Output
    finish: Literal["stop", "length", "error"] | None = None
    error: str = ""
    retryable: bool = False  # the error was a worker's, so the request may be tried again
    refused: bool = False  # the error was the request's own
    kv_handle: KVHandle | None = None
    pooled: bytes = b""  # little-endian float32: a Pooling request's vector, or its one score

    def by_token(self) -> "list[Output]":
        """As if each token had taken a step."""
        if len(self.tokens) < 2:
            return [self]
        parts = [
            Output(id=self.id, tokens=self.tokens[i : i + 1], logprobs=self.logprobs[i : i + 1])
            for i in range(len(self.tokens))
        ]
        for part in parts[: self.accepted_drafts]:
            part.accepted_drafts = 1
        first, last = parts[0], parts[-1]
        first.prompt_logprobs, first.cached_tokens = self.prompt_logprobs, self.cached_tokens
        first.queued, last.finish, last.kv_handle = self.queued, self.finish, self.kv_handle
        last.error, last.retryable, last.refused = self.error, self.retryable, self.refused
        return parts


class Load(Struct, frozen=True, kw_only=True):
    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0  # share of the pool that requests hold
    # Totals since the engine started.
    preemptions: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    prefilled_tokens: int = 0  # as they are computed; the two above count a prompt at admission
    generated_tokens: int = 0
    proposed_drafts: int = 0
    accepted_drafts: int = 0
    fetched_bytes: int = 0


class Vocabulary(Struct, frozen=True, tag=True):
    """What the engine must know of the tokenizer."""

    size: int  # ids from here up only pad the embedding, and are never sampled
    # For grammars, which need both.
    tokenizer: str | None = None  # as tokenizer.json has it
    eos: tuple[int, ...] = ()


class Submit(Struct, frozen=True, tag=True):
    requests: list[Request]


class Abort(Struct, frozen=True, tag=True):
    """Ends requests without a last Output. Unknown and finished ids are ignored."""

    ids: list[int]


class Flush(Struct, frozen=True, tag=True):
    """Takes one owner's pages out of the prefix cache. Running requests keep theirs."""

    owner: str


class MemoryNeeds(Struct, frozen=True, kw_only=True, tag=True):
    """A model's demand for memory, in bytes for each of its ranks."""

    devices: list[str]  # the one whose memory each rank takes
    available: int  # on a whole device, with nothing loaded
    least: int  # with the smallest cache that is of use
    most: int  # with all the cache that its requests can fill


class MemoryGrant(Struct, frozen=True, tag=True):
    size: int  # bytes that each rank may take


class Fits(Struct, frozen=True, tag=True):
    """The model is supported and there is memory for it, so downloads may begin."""


class Ready(Struct, frozen=True, kw_only=True, tag=True):
    max_seq_len: int  # prompt plus output: the least of the setting, the model's and the pool's
    context_reason: str = "set by infer.max_seq_len"  # which of those it is, in words
    vocab_size: int  # rows of the embedding
    device: str
    isa: str
    attention: str
    slots: int = 1  # requests that can run at once
    cache_tokens: int = 0
    page_size: int = 16
    lookahead: int = 0  # as in CacheLayout
    task: Task = "generate"
    dimensions: int = 0  # of an embedding
    lora_slots: int = 0  # adapters that can run at once
    images: ImageSpec | None = None
    no_images: str = TEXT_ONLY  # why, if it takes none
    facts: dict[str, str] = field(default_factory=dict)  # that a router's workers must share


class Report(Struct, frozen=True, tag=True):
    outputs: list[Output]
    load: Load


Command = Vocabulary | Submit | Abort | Flush
Notice = MemoryNeeds | Fits | Ready | Report


# Covers the messages below, and KV transfer. Every version must be able to read Hello and Welcome.
WIRE_VERSION = 3


class Hello(Struct, frozen=True, tag=True):
    session: int  # later ones are greater
    host: str  # the router's, as this worker reaches it
    token_port: int
    stats_port: int


class Order(Struct, frozen=True, tag=True):
    session: int
    number: int
    command: Submit | Abort | Flush | None  # None is a heartbeat


class Welcome(Struct, frozen=True, tag=True):
    session: int
    wire_version: int
    pid: int
    disaggregates: bool
    slots: int
    ready: Ready


class Outputs(Struct, frozen=True, tag=True):
    session: int
    number: int
    outputs: list[Output]


class Stats(Struct, frozen=True):
    session: int
    load: Load
    draining: bool
