"""Summarises a scene or a state for its repr."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxsleep._base.status import Status
from jaxsleep._base.text_table import TextTable
from jaxsleep._geometry.kinds import SHAPE_TYPES

SHOWN = 8  # rows


def counted(count: int, one: str, many: str) -> str:
    """Formats a count with the singular or the plural noun."""
    return f"{count:,} {one if count == 1 else many}"


def numbers(values: Any) -> str:
    """Formats a number or a vector to four significant digits."""
    texts = [f"{round(x, 6) + 0.0:.4g}" for x in np.ravel(values).tolist()]
    return texts[0] if np.ndim(values) == 0 else f"({', '.join(texts)})"


def and_more(count: int, what: str) -> str:
    """Returns the footer that counts the rows beyond `SHOWN`, or "" if there are none."""
    return f"and {count - SHOWN:,} more {what}" if count > SHOWN else ""


def is_readable(tree: Any) -> bool:
    """Returns whether this process has all values. A state may also hold tracers, shapes, axes or `float0` zeros."""

    def readable(x: Any) -> bool:
        if isinstance(x, jax.Array):
            return not isinstance(x, jax.core.Tracer) and not x.is_deleted() and x.is_fully_addressable
        return isinstance(x, np.ndarray | np.generic) and x.dtype != jax.dtypes.float0

    return all(map(readable, jax.tree.leaves(tree, is_leaf=lambda x: x is None)))


def shape_text(kinds: np.ndarray, sizes: np.ndarray) -> str:
    """Describes the shape of a body whose parts have these kinds and sizes."""
    if len(kinds) != 1:
        return f"{len(kinds):,} parts"
    shape = SHAPE_TYPES[kinds[0]]
    return shape.name + (numbers(sizes[0][list(shape.shown)]) if shape.shown else "")


def _faults(status: int) -> str:
    return Status(status).name or "ok"


def _span(values: np.ndarray) -> str:
    low, high = numbers(values.min()), numbers(values.max())
    return low if low == high else f"{low} to {high}"


def _bodies(state: Any, kinds: Sequence[str]) -> tuple[Sequence[str], list[list[str]], str]:
    bodies, colliders = jax.device_get((state.bodies, state.colliders))
    names = {slot: name for name, slot in state.static.names if bodies.generation[slot] == 0}
    slots = np.flatnonzero(bodies.alive).tolist()
    # Of a long list, the named and the awake bodies say most.
    shown = sorted(sorted(slots, key=lambda slot: (slot not in names, not bodies.awake[slot]))[:SHOWN])

    def parts(slot: int) -> Any:
        return [slot] if colliders.body is None else colliders.used & (colliders.body == slot)

    rows = [
        [
            str(slot),
            names.get(slot, ""),
            shape_text(colliders.kind[parts(slot)], colliders.size[parts(slot)]),
            ("awake" if bodies.awake[slot] else "asleep") if bodies.dynamic[slot] else kinds[bodies.kind[slot]],
            str(bodies.island[slot]) if bodies.dynamic[slot] else "",
            numbers(bodies.position[slot].round(4)),
            numbers(np.linalg.norm(bodies.velocity[slot]).round(4)),
        ]
        for slot in shown
    ]
    header = "slot", "name", "shape", "state", "island", "position, m", "speed, m/s"
    return header, rows, and_more(len(slots), "bodies")


def _worlds(state: Any) -> tuple[Sequence[str], list[list[str]], str]:
    time, status, alive, awake = jax.device_get((state.time, state.status, state.bodies.alive, state.bodies.awake))
    faulty_first = np.argsort(status.ravel() == 0, kind="stable")[:SHOWN]
    rows = [
        [
            ", ".join(map(str, at)),
            numbers(time[at]),
            str(alive[at].sum()),
            str(awake[at].sum()),
            _faults(int(status[at])),
        ]
        for at in zip(*np.unravel_index(np.sort(faulty_first), status.shape), strict=True)
    ]
    return ("world", "time, s", "bodies", "awake", "status"), rows, and_more(status.size, "worlds")


def describe_state(state: Any, kinds: Sequence[str], details: bool) -> TextTable:
    """Summarises a state in a title, and with `details` in a table of its bodies or its worlds."""
    batch, slots = (getattr(x, "shape", None) for x in (state.steps, state.bodies.alive))
    if batch is None or slots is None or len(slots) != len(batch) + 1:
        return TextTable("State(a tree of other values than a world's)")
    worlds = f"{' x '.join(f'{n:,}' for n in batch)} worlds, " if batch else ""
    shown = state.bodies.tables(), state.colliders.tables(), state.time, state.status
    if not is_readable(shown) or not math.prod(batch):
        return TextTable(f"State({worlds}{counted(slots[-1], 'slot', 'slots')})")
    alive, awake, time, status = jax.device_get((state.bodies.alive, state.bodies.awake, state.time, state.status))
    parts = [counted(alive.sum(), "body", "bodies"), f"{awake.sum():,} awake", f"time {_span(time)} s"]
    parts += [_faults(int(np.bitwise_or.reduce(status, None)))] if status.any() else []
    title = f"State({worlds}{', '.join(parts)})"
    return TextTable(title, *(_worlds(state) if batch else _bodies(state, kinds))) if details else TextTable(title)
