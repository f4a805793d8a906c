"""How one run of a stage is laid out: its worlds, its chunk size, and the kind of differentiation it serves."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._pool import lanes, loop
from jaxsleep._pool.calls import COMPILES_LOOPS
from jaxsleep._pool.kernel import Groups, Kernel
from jaxsleep._pool.lists import WORD, Rows, ceil_divide

# (most rows, lanes). Narrow chunks stay in the first cache and waste few lanes, but before jax 0.12 each operation on
# a chunk is dispatched by itself. Odd multiples of 16 keep the columns of a block from sharing cache sets.
_CPU_WIDTHS = () if COMPILES_LOOPS else ((128, 16), (1024, 48), (4096, 112))
_CPU_WIDEST = 16 if COMPILES_LOOPS else 240
# On an accelerator each trip of a loop may wait for the host, so chunks are few and large.
_ACCELERATOR_WIDEST = 32768


@dataclasses.dataclass(frozen=True)
class Mode:
    """Decided when a pooled function is lowered."""

    cpu: bool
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
        load = self.worlds * self.parts * self.crowding
        if self.mode.cpu:
            return next((width for rows, width in _CPU_WIDTHS if load <= rows), _CPU_WIDEST)
        return min(ceil_divide(load, WORD) * WORD, _ACCELERATOR_WIDEST)

    def bodies(self, mask: Array) -> Rows:
        """On an accelerator, a chunk that holds every body costs less than asking the device whether it is empty."""
        return Rows.of(mask, self.width).replace(single=not self.mode.cpu and self.size <= self.width)

    def for_each(self, *work: loop.Pass | loop.Rounds, **tables: dict[str, Array]) -> Groups:
        """See `loop.for_each`."""
        return loop.for_each(work, tables, width=self.width, cpu=self.mode.cpu, taped=self.mode.taped)

    def lanes(self, function: Any, **groups: dict[str, Array]) -> dict[str, Array]:
        """Runs a kernel that returns `{"lane": {...}}` on gathered rows, without derivatives.

        A group called `sides` has two rows per lane.
        """
        layout = lanes.Layout(self.width, (("sides", 1),), self.mode.cpu)
        return lanes.apply(Kernel(function), layout, lax.stop_gradient(groups))["lane"]

    def spread(self, per_world: Array) -> Array:
        """A value of each world, for each of its bodies."""
        return jnp.repeat(per_world, self.slots, axis=0)

    def by_world(self, table: Array) -> Array:
        return table.reshape(self.worlds, -1, *table.shape[1:])

    def slot_numbers(self) -> Array:
        """The slot of each body within its world."""
        return lax.broadcasted_iota(jnp.int32, (self.worlds, self.slots), 1).reshape(-1)
