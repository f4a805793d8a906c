"""Describes one run of a stage: its worlds, its chunk width and its mode of differentiation."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._runtime import lanes, loop
from jaxsleep._runtime.kernel import Groups, Kernel
from jaxsleep._runtime.lists import WORD, Rows, ceil_divide, when
from jaxsleep._runtime.waits import with_few_waits

T = TypeVar("T")

# On an accelerator each loop iteration may wait for the host, so chunks are few and large.
_WIDEST = 32768


@dataclasses.dataclass(frozen=True)
class Mode:
    """Says how a pooled function runs. It is decided at lowering time."""

    native: bool  # lowered to native code; otherwise to XLA's program, which is tuned for accelerators
    records: bool = False  # the run that fills the tape of a derivative
    derivative: bool = False  # inside a JVP or VJP: only float results matter
    taped: bool = False  # inside a VJP, so loops record a tape

    @property
    def avoids_waits(self) -> bool:
        """Tells whether passes are arranged for few waits of an accelerator, which a tape does not allow."""
        return not (self.native or self.derivative)


@dataclasses.dataclass(frozen=True)
class Pool:
    """Flattens all worlds into one: row `i` of world `w`, in a table with `n` rows per world, is row `w * n + i`."""

    mode: Mode
    worlds: int
    slots: int  # bodies per world
    parts: int  # colliders per world
    crowding: int = 1  # factor on the usual number of pairs per collider
    chunk: int = 0  # if not 0, the lanes that an accelerator's chunk needs; otherwise it has one for each usual pair

    @property
    def size(self) -> int:
        return self.worlds * self.slots

    @property
    def width(self) -> int:
        """Returns the number of lanes in a chunk."""
        wanted = self.chunk or self.worlds * self.parts * self.crowding
        return WORD if self.mode.native else min(ceil_divide(wanted, WORD) * WORD, _WIDEST)

    def listed(self, mask: Array) -> Rows:
        """Lists the rows at which a flat mask is true. On an accelerator the list is dense."""
        return Rows.of(mask, self.width).replace(dense=not self.mode.native)

    def if_needed(self, needed: Any, body: Callable[[T], T], carry: T) -> T:
        """Applies a light `body` that changes nothing unless `needed`. On an accelerator, asking would cost more."""
        return when(not self.mode.native or needed, body, carry)

    def grain(self, chunks: int) -> int:
        """Returns the grain size of a parallel loop: `chunks` per task, or 0 in XLA's program and in derivatives."""
        return chunks if self.mode.native and not self.mode.derivative else 0

    def for_each(self, *work: loop.Pass | loop.Rounds, extents: loop.Extents | None = None, **tables: Any) -> Groups:
        """Runs `loop.for_each`, with a tape in reverse mode."""
        if self.mode.avoids_waits:
            work = tuple(with_few_waits(work))
        return loop.for_each(work, tables, extents or {}, taped=self.mode.taped)

    def lanes(self, function: Any, *options: Any, **groups: dict[str, Array]) -> dict[str, Array]:
        """Runs a kernel that returns `{"lane": {...}}` on gathered rows, without derivatives.

        A group called `sides` has two rows per lane.
        """
        return lanes.apply(Kernel(function).given(*options), {"sides": 1}, lax.stop_gradient(groups))["lane"]

    def spread(self, per_world: Array) -> Array:
        """Broadcasts one value per world to all bodies of that world."""
        return lax.broadcast_in_dim(per_world, (self.worlds, self.slots), (0,)).reshape(self.size)

    def per_world(self, table: Array) -> int:
        """Returns the number of rows that a table has in each world."""
        return table.shape[0] // self.worlds

    def by_world(self, table: Array) -> Array:
        """Reshapes a flat table to (world, row, ...)."""
        return table.reshape(self.worlds, self.per_world(table), *table.shape[1:])

    def slot_numbers(self) -> Array:
        """Returns the slot of each body within its world."""
        return lax.broadcasted_iota(jnp.int32, (self.worlds, self.slots), 1).reshape(-1)
