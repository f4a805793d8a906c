"""Defines the primitive that overwrites selected worlds of a batch.

Its operands are the condition, the new leaves and the old leaves. A new leaf without world axes is broadcast.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad, batching

from jaxsleep._runtime.access import Span, put, take
from jaxsleep._runtime.codegen.call import Job, WorldGroups, run
from jaxsleep._runtime.codegen.programs import WORLDS
from jaxsleep._runtime.codegen.reader import is_supported
from jaxsleep._runtime.lists import WORD, Rows
from jaxsleep._runtime.primitives.make import make_primitive, mapped_size, merged_axes, worlds_first

T = TypeVar("T")


def _halves(leaves: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
    return leaves[: len(leaves) // 2], leaves[len(leaves) // 2 :]


def _copy(width: int, condition: Array, new: Sequence[Array], old: Sequence[Array]) -> list[Array]:
    """Copies the selected worlds, `width` at a time. The old leaves must have exactly one world axis."""

    def copy(worlds: Array, tables: list[Array]) -> list[Array]:
        index: Any = Span(worlds[0], 1) if width == 1 else worlds
        rows = [
            take(a, index) if a.ndim == b.ndim else lax.broadcast(a, (width,)) for a, b in zip(new, old, strict=True)
        ]
        return [put(table, index, x) for table, x in zip(tables, rows, strict=True)]

    return Rows.of(condition, width).fold(copy, list(old))


def _lower_xla(condition: Array, *leaves: Array, operation: None) -> list[Array]:
    new, old = _halves(leaves)
    flat = [
        [merged_axes(x, condition.ndim) if x.ndim == b.ndim else x for x, b in zip(side, old, strict=True)]
        for side in (new, old)
    ]
    results = _copy(min(condition.size, 16 * WORD), condition.reshape(-1), *flat)
    return [x.reshape(b.shape) for x, b in zip(results, old, strict=True)]


def _lower_native(condition: Array, *leaves: Array, operation: None) -> list[Array]:
    """Lowers to a native call in which all sizes are symbolic. Leaves of unsupported dtypes are left to XLA."""
    new, old = _halves(leaves)
    own = [i for i, x in enumerate(old) if x.size and is_supported(x.dtype)]
    others = [i for i, x in enumerate(old) if x.size and i not in own]
    rows = [tuple(f"size{i}_{axis}" for axis in range(old[i].ndim - condition.ndim)) for i in own]
    shapes = [(WORLDS, *row) for row in rows]
    shapes += [(WORLDS, *row) if new[i].ndim == old[i].ndim else row for i, row in zip(own, rows, strict=True)]

    def copy(*arrays: Array) -> list[Array]:
        return _copy(1, arrays[-1], *_halves(arrays[:-1])[::-1])

    job = Job(copy, __name__, "", [*shapes, (WORLDS,)], WorldGroups(condition.size), len(own))
    results = dict(
        zip(own, run(job, [*(side[i] for side in (old, new) for i in own), condition]) if own else (), strict=True)
    )
    if others:
        rest = _lower_xla(condition, *(side[i] for side in (new, old) for i in others), operation=None)
        results.update(zip(others, rest, strict=True))
    return [results.get(i, x) for i, x in enumerate(old)]


def _batch_overwrite(arguments: Any, axes: Any, operation: None) -> tuple[Any, list[int]]:
    worlds = mapped_size(arguments, axes)
    (new, old), (new_axes, old_axes) = _halves(arguments[1:]), _halves(axes[1:])
    condition, *old = worlds_first([arguments[0], *old], [axes[0], *old_axes], worlds)

    def source(a: Array, axis: int | None, b: Array) -> Array:
        if axis is None and a.ndim == b.ndim - condition.ndim:
            return a
        (a,) = worlds_first([a], [axis], worlds)
        return jnp.broadcast_to(lax.expand_dims(a, range(1, 1 + b.ndim - a.ndim)), b.shape)

    return _overwrite.bind(condition, *map(source, new, new_axes, old), *old, operation=None), [0] * len(old)


def _overwrite_jvp(arguments: Any, tangents: Any, operation: None) -> tuple[Any, Any]:
    condition = arguments[0]

    def choose(a: Any, b: Any) -> Any:
        if isinstance(a, ad.Zero) and isinstance(b, ad.Zero):
            return b
        a, b = ad.instantiate_zeros(a), ad.instantiate_zeros(b)
        mask = lax.expand_dims(condition, range(condition.ndim, b.ndim))
        return jnp.where(mask, jnp.broadcast_to(a, b.shape), b)

    return _overwrite.bind(*arguments, operation=None), list(map(choose, *_halves(tangents[1:])))


_overwrite = make_primitive(
    "overwrite_worlds", lambda *avals, operation: _halves(avals[1:])[1], _lower_xla, _lower_native
)
batching.primitive_batchers[_overwrite] = _batch_overwrite
ad.primitive_jvps[_overwrite] = _overwrite_jvp


def overwrite_worlds(condition: Array, new: T, old: T) -> T:
    """Copies the worlds where the condition holds from `new` into `old`. The other worlds cost nothing."""
    leaves, structure = jax.tree.flatten(old)
    return jax.tree.unflatten(structure, _overwrite.bind(condition, *jax.tree.leaves(new), *leaves, operation=None))
