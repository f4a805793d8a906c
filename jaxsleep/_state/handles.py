"""Defines generational handles, and resolves names, indices and masks to them."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsleep._base.status import InvalidHandle
from jaxsleep._base.text_table import TextTable
from jaxsleep._runtime.access import take
from jaxsleep._state.arguments import Reader, is_traced, namespace, suggestion
from jaxsleep._state.describe import SHOWN, and_more, counted, is_readable
from jaxsleep._state.devices import spans_hosts
from jaxsleep._state.state import State

ANY_GENERATION = -1  # an index stands for whichever body has the slot
IF_ALIVE = -2  # a mask may cover free slots, which are skipped


@dataclasses.dataclass(frozen=True, eq=False)
class Handle:
    """Refers to one row or to several, each by an index and a generation.

    A handle for several has `len`, indexing and iteration. A concrete single one is hashable.
    """

    index: Any
    generation: Any

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(cls)

    @classmethod
    def first(cls, index: Any) -> Self:
        """Makes the handle of generation 0, for whatever has had these rows since the scene was built."""
        return cls(np.asarray(index, "int32")[()], np.zeros(np.shape(index), "int32")[()])

    @classmethod
    def noun(cls) -> str:
        return cls.__name__.lower()

    def __len__(self) -> int:
        if not np.shape(self.index):
            raise TypeError(f"this {type(self).__name__} stands for a single {self.noun()}, so it has no length")
        return len(self.index)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, key: Any) -> Self:
        len(self)
        xp = namespace(self, key)
        return type(self)(xp.asarray(self.index)[key], xp.asarray(self.generation)[key])

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, type(self)):
            return NotImplemented
        return np.array_equal(self.index, other.index) and np.array_equal(self.generation, other.generation)

    def __hash__(self) -> int:
        if is_traced(self) or np.shape(self.index):
            raise TypeError(f"only a concrete {type(self).__name__} that stands for a single {self.noun()} is hashable")
        return hash((int(self.index), int(self.generation)))

    def __repr__(self) -> str:
        with np.printoptions(threshold=SHOWN):
            return f"{type(self).__name__}(index={self.index}, generation={self.generation})"

    def _repr_html_(self) -> str:
        if not is_readable(self):
            return TextTable(repr(self)).html()
        slots, generations = (x.ravel() for x in np.broadcast_arrays(self.index, self.generation))
        rows = [[str(a), str(b)] for a, b in zip(slots[:SHOWN], generations, strict=False)]
        title = f"{type(self).__name__}({counted(len(slots), 'handle', 'handles')})"
        return TextTable(title, ("index", "generation"), rows, and_more(len(slots), "handles")).html()


class Body(Handle):
    """Refers to a body by its slot, and by how often that slot had been freed when the body got it.

    A handle for several bodies has `len`, indexing and iteration. A concrete single one is hashable.
    """


class SoftBody(Body):
    """Refers to a soft body, as the `Body` of its first piece."""


class Joint(Handle):
    """Refers to one joint or several, like a `Body`."""


class Site(Handle):
    """Refers to one site or several, like a `Body`."""


class Part(NamedTuple):
    """Identifies one collider by its body and its number.

    The parts of a compound shape are numbered from 0 in their order, and later ones count on from there.
    """

    body: Any
    number: Any


def named_part(state: State, name: str) -> Part:
    """Returns the collider of a model's geom."""
    known = {geom: part for geom, *part in state.static.geom_names}
    if name not in known:
        raise ValueError(f"{name!r} is not a geom that collides in this scene.{suggestion(name, known)}")
    return Part(Body.first(known[name][0]), known[name][1])


H = TypeVar("H", bound=Handle)
Names = Iterable[tuple[str, int]]


def label(noun: str, names: Names, row: int) -> str:
    """Describes a row for a message, by its name if it has one."""
    name = next((name for name, named in names if named == row), None)
    return f"{noun} {row}" if name is None else f"{noun} {name!r}"


def name_of(state: State, slot: int) -> str:
    """Describes the body in a slot for a message."""
    return label("body", state.static.names, slot)


def as_handle(kind: type[H], names: Names | dict[str, int], given: Any, slots: int | None = None) -> H:
    """Converts a handle, a name, an index or a list of them to a handle. With `slots`, it takes a mask of that size."""
    noun, masks = kind.noun(), slots is not None
    if isinstance(given, kind):
        return kind(given.index, given.generation)
    if isinstance(given, str):
        if given not in (known := names if isinstance(names, dict) else dict(names)):
            raise ValueError(f"{noun} {given!r} is not a name in this scene.{suggestion(given, known)}")
        return kind.first(known[given])
    if isinstance(given, Handle):
        raise TypeError(f"{noun} must be a {kind.__name__}, a name or an index, got a {type(given).__name__}")
    if isinstance(given, np.ndarray) and given.dtype.kind in "UO":
        given = given.tolist()
    if isinstance(given, list | tuple) and (
        not given or any(isinstance(item, Handle | str | list | tuple) for item in given)
    ):
        names = names if isinstance(names, dict) else dict(names)
        parts = [as_handle(kind, names, item) for item in given] + [kind.first([])]
        xp = namespace(parts)
        return jax.tree.map(lambda *leaves: xp.concatenate([xp.ravel(x) for x in leaves]), *parts)
    wants = "a handle, a name, an index or a list of them" + (", or a mask over all slots" if masks else "")
    index = Reader(None, None, lambda _: "this call").array(noun, given, "iub" if masks else "iu", wants)
    if slots is None or index.dtype.kind != "b":
        return kind(index, np.full(index.shape, ANY_GENERATION, "int32"))
    if index.shape != (slots,):
        raise ValueError(f"a mask for {noun} must have one entry per slot, shape ({slots},), got shape {index.shape}")
    return kind(namespace(index).where(index, np.arange(slots, dtype="int32"), -1), np.full(slots, IF_ALIVE, "int32"))


class Selection(NamedTuple):
    """Holds the bodies that a call refers to, flattened, with their original shape and a reader for its arguments."""

    handle: Body
    shape: tuple[int, ...]
    reader: Reader


def _skipped_rows(state: State, index: np.ndarray, generation: np.ndarray) -> np.ndarray:
    """Marks the rows that stand for no body. Raises for one that should, but is known to exist in no world."""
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
    """Resolves the `body` argument of a call. If `strict`, it raises for a body that is known not to exist."""
    handle = as_handle(Body, state.static.names, body, state.bodies.alive.shape[-1] if masks else None)
    xp, shape = namespace(handle), np.shape(handle.index)
    index, generation = (xp.broadcast_to(xp.asarray(x), shape).reshape(-1) for x in (handle.index, handle.generation))
    skipped = _skipped_rows(state, index, generation) if strict and xp is np else False

    def describe(row: int) -> str:
        return name_of(state, index[row]) if xp is np and row < len(index) and index[row] >= 0 else "the given body"

    return Selection(
        Body(index.astype("int32"), generation.astype("int32")), shape, Reader(state.dt.dtype, shape, describe, skipped)
    )


def require_distinct(index: Any, reader: Reader) -> None:
    """Raises if an edit names a body, joint or vertex twice, because its two writes would race."""
    if not is_traced(index):
        rows = np.flatnonzero(~np.broadcast_to(reader.skipped, index.shape))
        for row in np.setdiff1d(rows, rows[np.unique(index[rows], return_index=True)[1]]):
            raise ValueError(f"{reader.describe(row)} is named twice in this edit. Name it once, or make two edits.")


def look_up(state: State, handle: Body) -> tuple[Array, Array]:
    """Returns which handles stand for a body in one world, and which are invalid."""
    index, generation = jnp.asarray(handle.index), jnp.asarray(handle.generation)
    bodies = state.bodies
    exists = (index >= 0) & (index < len(bodies.alive)) & take(bodies.alive, index)
    exists &= (generation < 0) | (take(bodies.generation, index) == generation)
    return exists, ~exists & (index != -1) & (generation != IF_ALIVE)


def select_rows(kind: type[Handle], names: Names, given: Any, count: int, dtype: Any) -> tuple[Any, Reader]:
    """Resolves joints or sites, of which there are `count`, to flat indices and a reader for their arguments."""
    index, noun = as_handle(kind, names, given).index, kind.noun()
    shape, index = np.shape(index), namespace(index).asarray(index).reshape(-1)
    if (known := not is_traced(index)) and (outside := (index < -1) | (index >= count)).any():
        raise InvalidHandle(f"{noun} {index[outside][0]} does not exist: this state has {noun}s 0 to {count - 1}")

    def describe(row: int) -> str:
        return label(noun, names, index[row]) if known and row < len(index) and index[row] >= 0 else f"the given {noun}"

    return index.astype("int32"), Reader(dtype, shape, describe, known and index < 0)
