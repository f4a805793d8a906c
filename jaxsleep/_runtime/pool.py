"""Describes one run of a stage: its worlds, its chunk width and its mode of differentiation."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._runtime import lanes, loop
from jaxsleep._runtime.kernel import Groups, Kernel
from jaxsleep._runtime.lists import WORD, Rows, ceil_divide

# On an accelerator each loop iteration may wait for the host, so chunks are few and large.
_WIDEST = 32768


@dataclasses.dataclass(frozen=True)
class Mode:
    """Says how a pooled function runs. It is decided at lowering time."""

    native: bool  # lowered to native code; otherwise to XLA's program, which is tuned for accelerators
    records: bool = False  # the run that fills the tape of a derivative
    derivative: bool = False  # inside a JVP or VJP: only float results matter
    taped: bool = False  # inside a VJP, so loops record a tape


@dataclasses.dataclass(frozen=True)
class Pool:
    """Flattens all worlds into one: row `i` of world `w`, in a table with `n` rows per world, is row `w * n + i`."""

    mode: Mode
    worlds: int
    slots: int  # bodies per world
    parts: int  # colliders per world
    crowding: int = 1  # factor on the usual number of pairs per collider

    @property
    def size(self) -> int:
        return self.worlds * self.slots

    @property
    def width(self) -> int:
        """Returns the number of lanes in a chunk."""
        return (
            WORD
            if self.mode.native
            else min(ceil_divide(self.worlds * self.parts * self.crowding, WORD) * WORD, _WIDEST)
        )

    def bodies(self, mask: Array) -> Rows:
        """Lists the bodies at which `mask` is true.

        On an accelerator a list that fits in one chunk always runs, which costs less than asking the device whether it
        is empty.
        """
        return Rows.of(mask, self.width).replace(single=not self.mode.native and self.size <= self.width)

    def grain(self, chunks: int) -> int:
        """Returns the grain size of a parallel loop: `chunks` per task, or 0 in XLA's program and in derivatives."""
        return chunks if self.mode.native and not self.mode.derivative else 0

    def for_each(self, *work: loop.Pass | loop.Rounds, extents: loop.Extents | None = None, **tables: Any) -> Groups:
        """Runs `loop.for_each`, with a tape in reverse mode."""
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
