"""The bounded memory of one subject."""

from collections import deque

from torch import Tensor

from otvm_cli.models.interface import Memory, MemoryEntry

INTERMEDIATE_SLOT_COUNT = 3
INTERMEDIATE_INTERVAL = 10


class MemoryBank:
    """Five slots: the anchor, the latest frame, and the last three of frames 9, 19, 29, ...

    Frames are counted from the anchor, in the direction of propagation.
    """

    def __init__(self) -> None:
        self._slots: deque[tuple[int, Memory]] = deque()

    @property
    def frames(self) -> list[int]:
        """The frame of each slot, oldest first."""
        return [frame for frame, _ in self._slots]

    def get_entries(self) -> list[MemoryEntry]:
        """Return the entries that the next frame reads, oldest first."""
        return [
            MemoryEntry(self._slots[-1][0] + 1 - frame, memory) for frame, memory in self._slots
        ]

    def get_entries_after(self, memory: Memory) -> list[MemoryEntry]:
        """Return what `get_entries` will return after `add_memory(memory)`."""
        bank = self.copy()
        bank.add_memory(memory)
        return bank.get_entries()

    def copy(self) -> "MemoryBank":
        """Return a bank that shares this one's memories."""
        bank = MemoryBank()
        bank._slots = self._slots.copy()
        return bank

    def set_anchor(self, memory: Memory) -> None:
        """Replace all slots with `memory`."""
        self._slots = deque([(0, memory)])

    def add_memory(self, memory: Memory, latest_only_keys: frozenset[str] = frozenset()) -> None:
        """Make `memory` the latest frame, and drop `latest_only_keys` from the other slots."""
        latest = self._slots[-1][0]
        if latest > 0 and (latest + 1) % INTERMEDIATE_INTERVAL:
            self._slots.pop()
        self._slots = deque(
            (frame, {key: x for key, x in older.items() if key not in latest_only_keys})
            for frame, older in self._slots
        )
        self._slots.append((latest + 1, memory))
        if len(self._slots) > INTERMEDIATE_SLOT_COUNT + 2:
            del self._slots[1]

    def get_state(self) -> dict[str, Tensor]:
        """Return the slots as a flat dictionary with keys `FRAME/KEY`."""
        return {
            f"{frame}/{key}": value
            for frame, memory in self._slots
            for key, value in memory.items()
        }

    def load_state(self, state: dict[str, Tensor]) -> None:
        """Restore the result of `get_state`."""
        slots: dict[int, Memory] = {}
        for name, value in state.items():
            frame, key = name.split("/", 1)
            slots.setdefault(int(frame), {})[key] = value
        self._slots = deque((frame, slots[frame]) for frame in sorted(slots))
