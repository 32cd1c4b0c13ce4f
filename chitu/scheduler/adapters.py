"""Gives each LoRA adapter that is in use one of the few slots that the ranks have for them."""

from chitu.protocol.messages import Adapter
from chitu.scheduler.sequence import Sequence


class AdapterSlots:
    def __init__(self, count: int) -> None:
        # What each slot last held, the least recently used first; and who uses it now.
        self._held: dict[int, Adapter | None] = dict.fromkeys(range(count))
        self._users: list[set[Sequence]] = [set() for _ in range(count)]

    def has_room(self, seq: Sequence) -> bool:
        return not seq.request.adapter or self._slot_for(seq.request.adapter) is not None

    def take(self, seq: Sequence) -> None:
        if adapter := seq.request.adapter:
            slot = self._slot_for(adapter)
            assert slot is not None
            del self._held[slot]
            self._held[slot], seq.adapter_slot = adapter, slot
            self._users[slot].add(seq)

    def release(self, seq: Sequence) -> None:
        if seq.request.adapter:
            self._users[seq.adapter_slot].discard(seq)

    def _slot_for(self, adapter: Adapter) -> int | None:
        own = [slot for slot, held in self._held.items() if held == adapter]
        return next(iter(own or [slot for slot in self._held if not self._users[slot]]), None)
