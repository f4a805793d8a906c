"""How one run of a stage is laid out: its worlds, its chunk size, and the kind of differentiation it serves."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._runtime import lanes, loop
from jaxsleep._runtime.kernel import Groups, Kernel
from jaxsleep._runtime.lists import WORD, Rows, ceil_divide

# On an accelerator each trip of a loop may wait for the host, so chunks are few and large.
_WIDEST = 32768


@dataclasses.dataclass(frozen=True)
class Mode:
    """Decided when a pooled function is lowered."""

    native: bool  # otherwise it is XLA's program, which is made for accelerators
    dense: bool = False  # it is being differentiated, so nothing may be skipped
    derivative: bool = False  # only the floats of its result are wanted, and its notes are filled in
    taped: bool = False  # in reverse mode


@dataclasses.dataclass(frozen=True)
class Pool:
    """All worlds as one: row `i` of world `w`, in a table with `n` rows per world, is row `w * n + i`."""

    mode: Mode
    worlds: int
    slots: int  # bodies per world
    parts: int  # colliders per world
    crowding: int = 1  # how many times more pairs than usual each of those has

    @property
    def size(self) -> int:
        return self.worlds * self.slots

    @property
    def width(self) -> int:
        """Lanes in a chunk."""
        return (
            WORD
            if self.mode.native
            else min(ceil_divide(self.worlds * self.parts * self.crowding, WORD) * WORD, _WIDEST)
        )

    def bodies(self, mask: Array) -> Rows:
        """On an accelerator, a chunk that holds every body costs less than asking the device whether it is empty."""
        return Rows.of(mask, self.width).replace(single=not self.mode.native and self.size <= self.width)

    def grain(self, chunks: int) -> int:
        """For a loop whose chunks are independent, of which so many are worth handing to another thread."""
        return chunks if self.mode.native and not self.mode.derivative else 0

    def for_each(self, *work: loop.Pass | loop.Rounds, **tables: dict[str, Array]) -> Groups:
        """See `loop.for_each`."""
        return loop.for_each(work, tables, taped=self.mode.taped)

    def lanes(self, function: Any, *options: Any, **groups: dict[str, Array]) -> dict[str, Array]:
        """Runs a kernel that returns `{"lane": {...}}` on gathered rows, without derivatives.

        A group called `sides` has two rows per lane.
        """
        return lanes.apply(Kernel(function).given(*options), {"sides": 1}, lax.stop_gradient(groups))["lane"]

    def spread(self, per_world: Array) -> Array:
        """A value of each world, for each of its bodies."""
        return lax.broadcast_in_dim(per_world, (self.worlds, self.slots), (0,)).reshape(self.size)

    def per_world(self, table: Array) -> int:
        """The number of a table's rows in each world."""
        return table.shape[0] // self.worlds

    def by_world(self, table: Array) -> Array:
        return table.reshape(self.worlds, self.per_world(table), *table.shape[1:])

    def slot_numbers(self) -> Array:
        """The slot of each body within its world."""
        return lax.broadcasted_iota(jnp.int32, (self.worlds, self.slots), 1).reshape(-1)
