"""Limits on the work in one step, so that no request holds up the others for long."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter

from chitu.config.schema import JUMP, InferConfig
from chitu.protocol.messages import Request
from chitu.protocol.step import StepResult
from chitu.scheduler.sequence import Sequence

MIN_AUTO_CHUNK = 32  # tokens. Fewer take as long, since the weights must be read anyway
AUTO_CHUNK_SECONDS = 0.3  # the target for a step that decoding requests are waiting on

CHEAP_MASK_SECONDS = 0.003  # a request whose masks take less never skips a step
MASK_BUDGET_SECONDS = 0.1  # for all costlier masks in a step
UNUSED_GRAMMARS = 8  # stay compiled with no request, as agents repeat their schemas
_COST_DECAY = 0.8  # a grammar that was costly in one step is likely to be so again soon


class TokenBudget:
    """How many prompt tokens a step may compute, and how many drafts a request may verify."""

    def __init__(self, config: InferConfig, max_seq_len: int) -> None:
        setting = config.prefill_chunk_size
        self._drafter_drafts = config.max_drafts
        self.write_ahead = config.max_drafts if config.uses_mtp else 0  # positions past a step's
        self.max_drafts = max(self._drafter_drafts, JUMP if config.jump_forward else 0)
        self.chunked = setting is not None  # whether a prompt may take several steps
        self.max_tokens = config.chunk or max_seq_len
        self._adaptive = setting == "auto" and config.device != "cuda"  # on a GPU any size is quick
        self._tokens_with_decode = 2 * MIN_AUTO_CHUNK if self._adaptive else self.max_tokens

    def drafts(self, request: Request) -> int:
        return self.max_drafts if request.grammar else self._drafter_drafts

    def tokens(self, *, decoding: bool) -> int:
        return self._tokens_with_decode if decoding else self.max_tokens

    def observe(self, tokens: int, seconds: float) -> None:
        """Adapts to the measured speed, which depends on model, machine and context length."""
        if self._adaptive and tokens and seconds > 0:
            fitting = int(tokens * AUTO_CHUNK_SECONDS / seconds)
            # A quick step on a few tokens understates the speed, so it never lowers the budget.
            if seconds > AUTO_CHUNK_SECONDS or fitting > self._tokens_with_decode:
                self._tokens_with_decode = min(max(fitting, MIN_AUTO_CHUNK), self.max_tokens)


@dataclass(slots=True)
class _GrammarEntry:
    id: int
    seconds: float | None = None  # that its first masks may take; None until it is compiled
    users: set[Sequence] = field(default_factory=set)


class GrammarBudget:
    """Has the runner compile a grammar before its request is admitted, and limits mask time.

    When the masks of a step would take too long, the costly requests take turns.
    """

    def __init__(self) -> None:
        self._entries: dict[str, _GrammarEntry] = {}  # by source, least recently released first
        self._compiling: dict[int, _GrammarEntry] = {}
        self._updates: dict[int, str | None] = {}  # for the next Step.grammars
        self._ids = count()
        self._costs: dict[Sequence, float] = {}  # seconds that each one's next masks may take
        self._admitted_cost = 0.0  # of the requests admitted in this step

    @property
    def compiling(self) -> bool:
        """Whether steps must go on even if empty, since their results say what is compiled."""
        return bool(self._compiling)

    @property
    def costly(self) -> list[Sequence]:
        return [seq for seq, seconds in self._costs.items() if seconds > CHEAP_MASK_SECONDS]

    def begin_step(self, scheduled: dict[Sequence, int]) -> None:
        """Removes from `scheduled` the costly sequences whose turn it is not."""
        self._admitted_cost = spent = 0.0
        costs = self._costs
        costly = [seq for seq in self.costly if seq in scheduled]
        for seq in sorted(costly, key=attrgetter("served")):
            if spent and spent + costs[seq] > MASK_BUDGET_SECONDS:
                del scheduled[seq]
            else:
                spent += costs[seq]

    def admits(self, seq: Sequence, source: str) -> bool:
        """Whether it may be admitted in this step. Asks for a new grammar to be compiled."""
        if not (entry := self._entries.get(source)):
            entry = self._entries[source] = _GrammarEntry(next(self._ids))
            self._compiling[entry.id], self._updates[entry.id] = entry, source
        entry.users.add(seq)
        if entry.seconds is None:
            return False
        if (cost := self._costs.setdefault(seq, entry.seconds)) > CHEAP_MASK_SECONDS:
            if self._admitted_cost and self._admitted_cost + cost > MASK_BUDGET_SECONDS:
                return False
            self._admitted_cost += cost
        return True

    def take_updates(self) -> dict[int, str | None]:
        updates, self._updates = self._updates, {}
        return updates

    def observe(self, result: StepResult, seqs: Iterable[Sequence]) -> None:
        for grammar_id, seconds in result.compiled.items():
            if entry := self._compiling.pop(grammar_id, None):
                entry.seconds = seconds
        for seq in seqs if result.grammar_seconds else ():
            if seq in self._costs and seq.block_table.slot in result.grammar_seconds:
                latest = result.grammar_seconds[seq.block_table.slot]
                self._costs[seq] = max(latest, _COST_DECAY * self._costs[seq])

    def release(self, seq: Sequence, source: str) -> None:
        self._costs.pop(seq, None)
        if not (entry := self._entries.pop(source, None)):
            return
        entry.users.discard(seq)
        self._entries[source] = entry
        if not entry.users and entry.seconds is None:  # other grammars would queue behind it
            self._evict(source)
        unused = [each for each, kept in self._entries.items() if not kept.users]
        for each in unused[:-UNUSED_GRAMMARS]:
            self._evict(each)

    def _evict(self, source: str) -> None:
        grammar_id = self._entries.pop(source).id
        self._compiling.pop(grammar_id, None)
        if self._updates.pop(grammar_id, None) is None:  # the runner has been sent it
            self._updates[grammar_id] = None
