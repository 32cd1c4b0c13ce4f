"""Ways of bringing tokens to the ranks that hold their experts, and the results back.

A dispatcher is a generator that pauses while its data travels, so that another can compute.
All add the ranks' results in rank order, so they give the same bits."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from math import ceil

import torch
from torch import Tensor

from chitu.distributed.group import Group, Team, add_up

Work = Callable[[Tensor], Tensor]  # this rank's part of the result for each token
# Takes tokens, where their results go, and how many tokens each data-parallel rank has.
Dispatcher = Callable[[Tensor, Tensor, Sequence[int]], Iterator[None]]


def run_in_turns(dispatches: list[Iterator[None]]) -> None:
    while dispatches:
        dispatches = [each for each in dispatches if next(each, False) is None]


@dataclass(frozen=True)
class AllGather:
    """Every rank sees every token. Without data parallelism it does already, and this is `tp`."""

    team: Team
    work: Work

    def __call__(self, tokens: Tensor, y: Tensor, rows: Sequence[int]) -> Iterator[None]:
        everyones = self.team.peers.all_gather(tokens, rows)
        yield
        widths = [y.shape[1]] * self.team.group.size
        results = self.team.hand_back(self.work(everyones()), rows, widths)
        yield
        add_up(results(), into=y)


@dataclass(frozen=True)
class AllToAll:
    """Sends a token only to ranks with work for it. Ranks that share tokens each send a part."""

    stage: Group
    tp: Group
    work: Work
    loads: Callable[[Tensor], Tensor]  # [tokens, ranks]: how many of its experts each rank has
    room: int  # for pairs of a token and an expert, on a rank at once

    def of_any_size(self, tokens: Tensor, y: Tensor, rows: Sequence[int]) -> Iterator[None]:
        """The ranks first tell each other how much is coming. More than fits comes in rounds.

        On a GPU the host must wait to hear it, so this one is only for prompts.
        """
        own, ranks = self._own(tokens), range(self.stage.size)
        loads = self.loads(own)
        sizes = torch.stack([loads.count_nonzero(0), loads.sum(0)])
        told = self.stage.all_gather(sizes, [2 for _ in ranks])().cpu()
        arriving = told[0::2, self.stage.index].tolist()
        rounds = ceil(int(told[1::2].sum(0).max()) / self.room)

        going = [loads[:, rank].nonzero()[:, 0] for rank in ranks]
        answers: list[list[Tensor]] = [[] for _ in ranks]
        for turn in range(rounds):
            parts = [own[each[_part(len(each), turn, rounds)]] for each in going]
            counts = [len(range(count)[_part(count, turn, rounds)]) for count in arriving]
            results = yield from self._round_trip(parts, counts, y.shape[1])
            for answer, result in zip(answers, results, strict=True):
                answer.append(result)
        total = y.new_zeros(len(own), y.shape[1])
        for each, answer in zip(going, answers, strict=True):
            if len(each):
                total[each] += torch.cat(answer)
        self._join(total, y)

    def of_fixed_size(self, tokens: Tensor, y: Tensor, rows: Sequence[int]) -> Iterator[None]:
        """No shape depends on the routing. A buffer's spare rows are for no expert."""
        own, ranks = self._own(tokens), self.stage.size
        capacity = 1 << (ceil(max(*rows, 1) / self.tp.size) - 1).bit_length()
        buffers = own.new_full((ranks, capacity, own.shape[1]), -1)
        buffers[:, : len(own)] = torch.where(self.loads(own).T[..., None] > 0, own, -1)
        results = yield from self._round_trip(list(buffers), [capacity] * ranks, y.shape[1])
        total = y.new_empty(len(own), y.shape[1])
        add_up([result[: len(own)] for result in results], into=total)
        self._join(total, y)

    def _round_trip(
        self, parts: list[Tensor], counts: list[int], width: int
    ) -> Generator[None, None, list[Tensor]]:
        exchange = (self.stage.wire or self.stage).exchange  # a rank alone has no wire
        arrivals = exchange(parts, [(count, parts[0].shape[1]) for count in counts])
        yield
        results = self.work(torch.cat(arrivals())).split_with_sizes(counts)
        answers = exchange(results, [(len(part), width) for part in parts])
        yield
        return answers()

    def _own(self, tokens: Tensor) -> Tensor:
        return tokens[_part(len(tokens), self.tp.index, self.tp.size)]

    def _join(self, total: Tensor, y: Tensor) -> None:
        rows = [len(y[_part(len(y), rank, self.tp.size)]) for rank in range(self.tp.size)]
        y.copy_(self.tp.all_gather(total, rows)())


def _part(total: int, index: int, parts: int) -> slice:
    return slice(total * index // parts, total * (index + 1) // parts)
