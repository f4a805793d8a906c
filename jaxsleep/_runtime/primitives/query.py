"""Defines the primitive that runs queries against worlds. It has no derivative.

Its operands are the blank answers, the queries and the worlds. A mapped axis that the worlds lack has size 1 in them,
so many queries can share one world without copying it.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import batching

from jaxsleep._runtime.primitives.make import make_primitive, mapped_size, merged_axes, worlds_first

T = TypeVar("T")


def _flat(structure: Any, leaves: Sequence[Array]) -> tuple[Any, Any]:
    """Flattens the batch axes. Returns the rows of (blank answers, queries, world indices), and the worlds."""
    answers, questions, (marker, worlds) = structure.unflatten(leaves)
    shape = leaves[0].shape[: marker.ndim + 1]
    world = jnp.broadcast_to(jnp.arange(marker.size, dtype="int32").reshape(*marker.shape, 1), shape).ravel()
    rows = jax.tree.map(lambda x: merged_axes(x, len(shape)), (answers, questions))
    return (*rows, world), jax.tree.map(lambda x: merged_axes(x, marker.ndim), worlds)


def _shaped(answers: Sequence[Array], leaves: Sequence[Array]) -> list[Array]:
    return [x.reshape(like.shape) for x, like in zip(answers, leaves, strict=False)]


def _lower_xla(*leaves: Array, operation: Any) -> list[Array]:
    asker, structure = operation
    rows, worlds = _flat(structure, leaves)
    return _shaped(jax.tree.leaves(asker(*rows, worlds, False)), leaves)


def _lower_native(*leaves: Array, operation: Any) -> list[Array]:
    """Lowers to a native call in which the threads share the queries, and each sees all the worlds."""
    asker, structure = operation
    rows, worlds = _flat(structure, leaves)
    (arrays, like), template = jax.tree.flatten(rows), asker.template(rows, worlds)

    def ask(arrays: Sequence[Array], shared: Sequence[Array]) -> list[Array]:
        own, all_worlds = template.restore(worlds, shared)
        return jax.tree.leaves(own(*jax.tree.unflatten(like, arrays), all_worlds, True))

    count = len(jax.tree.leaves(rows[0]))
    return _shaped(
        template.run(ask, __name__, arrays, template.shapes, count) if arrays[0].size else arrays[:count], leaves
    )


def _answers(*avals: Any, operation: Any) -> Sequence[Any]:
    return avals[: operation[1].children()[0].num_leaves]


def _batch_questions(arguments: Any, axes: Any, operation: Any) -> tuple[Any, list[int]]:
    size, first = mapped_size(arguments, axes), len(arguments) - operation[1].children()[2].num_leaves
    worlds = worlds_first(arguments[first:], axes[first:], 1 if set(axes[first:]) == {None} else size)
    results = _questions.bind(*worlds_first(arguments[:first], axes[:first], size), *worlds, operation=operation)
    return results, [0] * len(results)


_questions = make_primitive("questions", _answers, _lower_xla, _lower_native)
batching.primitive_batchers[_questions] = _batch_questions


def answer(asker: Any, blank: T, questions: Any, world: Any) -> T:
    """Calls `asker(blank, questions, world_index, worlds, native)` once for all enclosing `vmap`s.

    The answers and questions have one row per query, and the worlds have one batch axis.
    `asker.template((blank, questions, world_index), worlds)` returns a `Template` with the shapes of the rows and with
    the worlds as its shared arrays. Its `restore` returns an asker and the worlds.
    """
    leaves, structure = jax.tree.flatten(lax.stop_gradient((blank, questions, (jnp.bool_(True), world))))
    return jax.tree.unflatten(jax.tree.structure(blank), _questions.bind(*leaves, operation=(asker, structure)))
