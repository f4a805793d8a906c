"""Handles, and the other ways of saying which bodies are meant."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsleep._describe import SHOWN, and_more, counted, is_readable
from jaxsleep._devices import spans_hosts
from jaxsleep._edits.arguments import Reader, is_traced, namespace, suggestion
from jaxsleep._pool.access import take
from jaxsleep._state import State
from jaxsleep._status import InvalidHandle
from jaxsleep._table import Table

ANY_GENERATION = -1  # an index stands for whichever body has the slot
IF_ALIVE = -2  # and a mask may cover free slots


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Body:
    """A handle: a slot, and how often that slot had been freed when the body got it.

    One that stands for several bodies has `len`, indexing and iteration. A concrete single one is hashable.
    """

    index: Any
    generation: Any

    def __len__(self) -> int:
        if not np.shape(self.index):
            raise TypeError("this Body stands for a single body, so it has no length")
        return len(self.index)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, key: Any) -> "Body":
        len(self)
        xp = namespace(self, key)
        return Body(xp.asarray(self.index)[key], xp.asarray(self.generation)[key])

    def __iter__(self) -> Iterator["Body"]:
        return (self[i] for i in range(len(self)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Body):
            return NotImplemented
        return np.array_equal(self.index, other.index) and np.array_equal(self.generation, other.generation)

    def __hash__(self) -> int:
        if is_traced(self) or np.shape(self.index):
            raise TypeError("only a concrete Body that stands for a single body is hashable")
        return hash((int(self.index), int(self.generation)))

    def __repr__(self) -> str:
        with np.printoptions(threshold=SHOWN):
            return f"Body(index={self.index}, generation={self.generation})"

    def _repr_html_(self) -> str:
        if not is_readable(self):
            return Table(repr(self)).html()
        slots, generations = (x.ravel() for x in np.broadcast_arrays(self.index, self.generation))
        rows = [[str(a), str(b)] for a, b in zip(slots[:SHOWN], generations, strict=False)]
        title = f"Body({counted(len(slots), 'handle', 'handles')})"
        return Table(title, ("index", "generation"), rows, and_more(len(slots), "handles")).html()


def name_of(state: State, slot: int) -> str:
    name = next((name for name, named in state.static.names if named == slot), None)
    return f"body {slot}" if name is None else f"body {name!r}"


def _as_handle(state: State, body: Any, masks: bool) -> Body:
    if isinstance(body, Body):
        return body
    if isinstance(body, str):
        names = dict(state.static.names)
        if body not in names:
            raise ValueError(f"body {body!r} is not a name in this scene.{suggestion(body, names)}")
        return Body(np.int32(names[body]), np.int32(0))
    if isinstance(body, np.ndarray) and body.dtype.kind in "UO":
        body = body.tolist()
    if isinstance(body, list | tuple) and (
        not body or any(isinstance(item, Body | str | list | tuple) for item in body)
    ):
        parts = [_as_handle(state, item, False) for item in body] + [Body(*np.zeros((2, 0), "int32"))]
        xp = namespace(parts)
        return jax.tree.map(lambda *leaves: xp.concatenate([xp.ravel(x) for x in leaves]), *parts)
    wants = "a handle, a name, an index or a list of them" + (", or a mask over all slots" if masks else "")
    index = Reader(None, None, lambda _: "this call").array("body", body, "iub" if masks else "iu", wants)
    if index.dtype.kind != "b":
        return Body(index, np.full(index.shape, ANY_GENERATION, "int32"))
    slots = state.bodies.alive.shape[-1]
    if index.shape != (slots,):
        raise ValueError(f"a mask for body must have one entry per slot, shape ({slots},), got shape {index.shape}")
    return Body(namespace(index).where(index, np.arange(slots, dtype="int32"), -1), np.full(slots, IF_ALIVE, "int32"))


class Selection(NamedTuple):
    """The bodies that a call means, flattened."""

    handle: Body
    shape: tuple[int, ...]
    reader: Reader


def _skipped_rows(state: State, index: np.ndarray, generation: np.ndarray) -> np.ndarray:
    """The rows that stand for no body. Raises for one that should, but is known to exist in no world."""
    slots, tables = state.bodies.alive.shape[-1], (state.bodies.alive, state.bodies.generation)
    if (outside := (index < -1) | (index >= slots)).any():
        raise InvalidHandle(f"body {index[outside][0]} does not exist: this state has slots 0 to {slots - 1}")
    if is_traced(tables) or spans_hosts(tables):
        return index < 0
    alive, current = (np.asarray(table).reshape(-1, slots)[:, index] for table in tables)
    absent = (index < 0) | ~(alive & ((generation < 0) | (current == generation))).any(0)
    if (gone := absent & (index >= 0) & (generation != IF_ALIVE)).any():
        raise InvalidHandle(f"{name_of(state, index[gone][0])} was removed, or never existed. Test with is_valid().")
    return absent


def select_bodies(state: State, body: Any, *, masks: bool = True, strict: bool = True) -> Selection:
    handle = _as_handle(state, body, masks)
    xp, shape = namespace(handle), np.shape(handle.index)
    index, generation = (xp.broadcast_to(xp.asarray(x), shape).reshape(-1) for x in (handle.index, handle.generation))
    skipped = _skipped_rows(state, index, generation) if strict and xp is np else False

    def describe(row: int) -> str:
        return name_of(state, index[row]) if xp is np and row < len(index) and index[row] >= 0 else "the given body"

    return Selection(
        Body(index.astype("int32"), generation.astype("int32")), shape, Reader(state.dt.dtype, shape, describe, skipped)
    )


def look_up(state: State, handle: Body) -> tuple[Array, Array]:
    """For one world: which handles stand for a body, and which are wrong."""
    index, generation = jnp.asarray(handle.index), jnp.asarray(handle.generation)
    bodies = state.bodies
    exists = (index >= 0) & (index < len(bodies.alive)) & take(bodies.alive, index)
    exists &= (generation < 0) | (take(bodies.generation, index) == generation)
    return exists, ~exists & (index != -1) & (generation != IF_ALIVE)
