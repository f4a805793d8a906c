"""The primitives that `vmap` leaves whole, because their functions treat all leading axes as worlds.

This is the only file that uses `jax.extend` and `jax.interpreters`.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxsleep._pool.access import put, take
from jaxsleep._pool.calls import tracing_for_cpu
from jaxsleep._pool.lanes import is_float
from jaxsleep._pool.lists import WORD, Rows
from jaxsleep._pool.pool import Mode

T = TypeVar("T")


def _primitive(name: str, run: Callable[..., Any], outputs: Callable[..., Any]) -> Primitive:
    """A primitive computed by `run(cpu, operation, *arguments)`."""
    primitive = Primitive(name)
    primitive.multiple_results = True

    @functools.partial(jax.jit, static_argnums=(0, 1))  # also traces once, however often it is lowered
    def compiled(cpu: bool, *arguments: Any) -> Any:
        with tracing_for_cpu(cpu):
            return run(cpu, *arguments)

    def on(cpu: bool) -> Callable[..., Any]:
        return lambda *arguments, operation: compiled(cpu, operation, *arguments)

    primitive.def_impl(
        lambda *arguments, operation: on(jax.default_backend() == "cpu")(*arguments, operation=operation)
    )
    primitive.def_abstract_eval(
        lambda *avals, operation: [a.update(weak_type=False) for a in outputs(operation, avals)]
    )
    mlir.register_lowering(primitive, mlir.lower_fun(on(False), multiple_results=True))
    mlir.register_lowering(primitive, mlir.lower_fun(on(True), multiple_results=True), platform="cpu")
    return primitive


def _worlds_first(arguments: Sequence[Array], axes: Sequence[int | None], worlds: int) -> list[Array]:
    pairs = zip(arguments, axes, strict=True)
    return [lax.broadcast(x, (worlds,)) if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]


def _mapped_size(arguments: Sequence[Array], axes: Sequence[int | None]) -> int:
    return next(x.shape[axis] for x, axis in zip(arguments, axes, strict=True) if axis is not None)


def _fold_into_worlds(primitive: Primitive, arguments: Any, axes: Any, operation: Any) -> tuple[Any, list[int]]:
    results = primitive.bind(*_worlds_first(arguments, axes, _mapped_size(arguments, axes)), operation=operation)
    return results, [0] * len(results)


def _no_tangent(x: Array) -> Any:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


# A function from worlds to worlds, f(x), and its derivatives.


class _Form(enum.Enum):
    PLAIN = "f(x)"
    DENSE = "f(x), skipping nothing"
    FORWARD = "f'(x) v"
    BACKWARD = "f'(x)ᵀ c"
    FORWARD_TWICE = "f''(x)[v, w] + f'(x) u"
    BACKWARD_FORWARD = "f''(x)[w]ᵀ c + f'(x)ᵀ u"


@dataclasses.dataclass(frozen=True)
class _Operation:
    """Its arguments are the leaves of x, and the float leaves of each vector. It is linear in the last one or two."""

    function: Callable[..., Any]
    structure: Any  # of x, which is the worlds and then the notes
    is_float: tuple[bool, ...]
    form: _Form

    def __repr__(self) -> str:
        return f"{self.function.__name__}: {self.form.value}"

    def bind(self, form: _Form, leaves: Sequence[Any], *vectors: Sequence[Any]) -> list[Array]:
        flat = [ad.instantiate_zeros(x) for vector in vectors for x in vector]
        return _pooled.bind(*leaves, *flat, operation=dataclasses.replace(self, form=form))

    def split(self, arguments: Sequence[Any]) -> tuple[Sequence[Any], list[list[Any]]]:
        leaves, size = len(self.is_float), sum(self.is_float)
        return arguments[:leaves], [list(arguments[i : i + size]) for i in range(leaves, len(arguments), size or 1)]

    def floats(self, leaves: Sequence[Any]) -> list[Any]:
        return [x for x, moves in zip(leaves, self.is_float, strict=True) if moves]

    def with_floats(self, leaves: Sequence[Any], floats: Sequence[Any]) -> list[Any]:
        new = iter(floats)
        return [next(new) if moves else x for x, moves in zip(leaves, self.is_float, strict=True)]


def _run(cpu: bool, operation: _Operation, *arguments: Array) -> list[Array]:
    leaves, vectors = operation.split(arguments)

    def call(mode: Mode, x: Sequence[Array]) -> list[Array]:
        tree = operation.structure.unflatten(operation.with_floats(leaves, x))
        return jax.tree.leaves(operation.function(*tree, mode))

    def moved(taped: bool, x: list[Array]) -> list[Array]:
        return operation.floats(call(Mode(cpu, dense=True, derivative=True, taped=taped), x))

    def forward(x: list[Array], vector: list[Array]) -> list[Array]:
        return jax.jvp(functools.partial(moved, False), (x,), (vector,))[1]

    def backward(x: list[Array], vector: list[Array]) -> list[Array]:
        return jax.vjp(functools.partial(moved, True), x)[1](vector)[0]

    x = operation.floats(leaves)
    if not vectors:
        return call(Mode(cpu, dense=operation.form is _Form.DENSE), x)
    derivative = forward if operation.form in (_Form.FORWARD, _Form.FORWARD_TWICE) else backward
    return derivative(x, *vectors) if len(vectors) == 1 else jax.jvp(derivative, (x, vectors[0]), (*vectors[1:],))[1]


def _outputs(operation: _Operation, avals: Sequence[Any]) -> Sequence[Any]:
    leaves, vectors = operation.split(avals)
    return operation.floats(leaves) if vectors else leaves


def _differentiate(arguments: Sequence[Array], tangents: Sequence[Any], operation: _Operation) -> tuple[Any, Any]:
    (leaves, vectors), (moved, moved_vectors) = operation.split(arguments), operation.split(tangents)
    moved = operation.floats(moved)
    if not vectors:
        results = operation.bind(_Form.DENSE, leaves)
        first_note = operation.structure.children()[0].num_leaves
        pushed = operation.bind(_Form.FORWARD, [*leaves[:first_note], *results[first_note:]], moved)
        return results, operation.with_floats([_no_tangent(x) for x in results], pushed)
    if len(vectors) > 1:
        raise NotImplementedError("jaxsleep has first and second derivatives, up to jax.hessian, but no third ones.")
    results = operation.bind(operation.form, leaves, *vectors)
    if all(isinstance(x, ad.Zero) for x in moved):
        return results, operation.bind(operation.form, leaves, *moved_vectors)
    second = _Form.FORWARD_TWICE if operation.form is _Form.FORWARD else _Form.BACKWARD_FORWARD
    return results, operation.bind(second, leaves, *vectors, moved, *moved_vectors)


def _transpose(cotangents: Sequence[Any], *arguments: Any, operation: _Operation) -> list[Any]:
    leaves, vectors = operation.split(arguments)
    forward = operation.form in (_Form.FORWARD, _Form.FORWARD_TWICE)
    pulled = operation.bind(_Form.BACKWARD if forward else _Form.FORWARD, leaves, cotangents)
    if len(vectors) > 1:  # a Hessian is symmetric
        pair = (cotangents, vectors[0]) if forward else (vectors[0], cotangents)
        pulled = operation.bind(_Form.BACKWARD_FORWARD, leaves, *pair, list(map(jnp.zeros_like, vectors[0]))) + pulled
    padded = [*[None] * (len(arguments) - len(pulled)), *pulled]
    return [x if ad.is_undefined_primal(old) else None for x, old in zip(padded, arguments, strict=True)]


_pooled = _primitive("pooled", _run, _outputs)
batching.primitive_batchers[_pooled] = functools.partial(_fold_into_worlds, _pooled)
ad.primitive_jvps[_pooled] = _differentiate
ad.primitive_transposes[_pooled] = _transpose


def pooled(function: Callable[[T, Any, Mode], tuple[T, Any]], worlds: T, notes: Any = None) -> T:
    """Calls `function(worlds, notes, mode)` once for all the worlds of any enclosing `vmap`.

    It returns the worlds and the notes, with their shapes unchanged. The notes are arrays of integers or flags, with
    the world axes first. What a dense run writes into them is handed to its derivatives, which then need not
    make the same decisions again.
    """
    leaves, structure = jax.tree.flatten((worlds, notes))
    operation = _Operation(function, structure, tuple(map(is_float, leaves)), _Form.PLAIN)
    return jax.tree.unflatten(structure, operation.bind(_Form.PLAIN, leaves))[0]


# A function of worlds without derivatives, which returns new values for a part of its argument.


def _run_query(cpu: bool, operation: Any, *leaves: Array) -> list[Array]:
    function, structure = operation
    return jax.tree.leaves(function(*structure.unflatten(leaves), Mode(cpu)))


def _first_argument(operation: Any, avals: Sequence[Any]) -> Sequence[Any]:
    return avals[: operation[1].children()[0].num_leaves]


_query = _primitive("pooled_query", _run_query, _first_argument)
batching.primitive_batchers[_query] = functools.partial(_fold_into_worlds, _query)


def pooled_query(function: Callable[[T, Any, Mode], T], result: T, inputs: Any) -> T:
    """Like `pooled`, for `function(result, inputs, mode)`, which returns a new `result` and passes no derivatives."""
    leaves, structure = jax.tree.flatten(lax.stop_gradient((result, inputs)))
    return jax.tree.unflatten(jax.tree.structure(result), _query.bind(*leaves, operation=(function, structure)))


# Questions about worlds, without derivatives. The arguments are blank answers, the questions, and the worlds. A mapped
# axis that the worlds lack has the size 1 in them, so many questions share one world.


def _run_questions(cpu: bool, operation: Any, *leaves: Array) -> list[Array]:
    function, structure = operation
    answers, questions, (marker, worlds) = structure.unflatten(leaves)
    shape = leaves[0].shape[: marker.ndim + 1]
    world = jnp.broadcast_to(jnp.arange(marker.size, dtype="int32").reshape(*marker.shape, 1), shape).ravel()
    answers, questions = jax.tree.map(lambda x: lax.collapse(x, 0, len(shape)), (answers, questions))
    worlds = jax.tree.map(lambda x: lax.collapse(x, 0, len(shape)), worlds)
    results = jax.tree.leaves(function(answers, questions, world, worlds, cpu))
    return [x.reshape(like.shape) for x, like in zip(results, leaves, strict=False)]


def _batch_questions(arguments: Any, axes: Any, operation: Any) -> tuple[Any, list[int]]:
    size, first = _mapped_size(arguments, axes), len(arguments) - operation[1].children()[2].num_leaves
    worlds = _worlds_first(arguments[first:], axes[first:], 1 if set(axes[first:]) == {None} else size)
    results = _questions.bind(*_worlds_first(arguments[:first], axes[:first], size), *worlds, operation=operation)
    return results, [0] * len(results)


_questions = _primitive("questions", _run_questions, _first_argument)
batching.primitive_batchers[_questions] = _batch_questions


def answer(function: Callable[[T, Any, Array, Any, bool], T], blank: T, questions: Any, world: Any) -> T:
    """Calls `function(blank, questions, world of each, worlds, cpu)` once for any enclosing `vmap`.

    The answers and questions have one row each, and the tables of the worlds are joined as in a `Pool`.
    """
    leaves, structure = jax.tree.flatten(lax.stop_gradient((blank, questions, (jnp.bool_(True), world))))
    return jax.tree.unflatten(jax.tree.structure(blank), _questions.bind(*leaves, operation=(function, structure)))


# Overwriting whole worlds. The arguments are the condition, the new leaves and the old ones. A new leaf without world
# axes serves every world.


def _halves(leaves: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
    return leaves[: len(leaves) // 2], leaves[len(leaves) // 2 :]


def _run_overwrite(cpu: bool, _: None, condition: Array, *leaves: Array) -> list[Array]:
    new, old = _halves(leaves)

    def flat(x: Array) -> Array:
        return x.reshape(condition.size, *x.shape[condition.ndim :])

    def copy(worlds: Array, tables: list[Array]) -> list[Array]:
        rows = [
            take(flat(a), worlds) if a.ndim == b.ndim else lax.broadcast(a, worlds.shape)
            for a, b in zip(new, old, strict=True)
        ]
        return [put(table, worlds, x) for table, x in zip(tables, rows, strict=True)]

    chosen = Rows.of(condition.reshape(-1), 1 if cpu else min(condition.size, 16 * WORD))
    return [x.reshape(b.shape) for x, b in zip(chosen.fold(copy, [flat(b) for b in old]), old, strict=True)]


def _batch_overwrite(arguments: Any, axes: Any, operation: None) -> tuple[Any, list[int]]:
    worlds = _mapped_size(arguments, axes)
    (new, old), (new_axes, old_axes) = _halves(arguments[1:]), _halves(axes[1:])
    condition, *old = _worlds_first([arguments[0], *old], [axes[0], *old_axes], worlds)

    def source(a: Array, axis: int | None, b: Array) -> Array:
        if axis is None and a.ndim == b.ndim - condition.ndim:
            return a
        (a,) = _worlds_first([a], [axis], worlds)
        return jnp.broadcast_to(lax.expand_dims(a, range(1, 1 + b.ndim - a.ndim)), b.shape)

    return _overwrite.bind(condition, *map(source, new, new_axes, old), *old, operation=None), [0] * len(old)


def _differentiate_overwrite(arguments: Any, tangents: Any, operation: None) -> tuple[Any, Any]:
    condition = arguments[0]

    def choose(a: Any, b: Any) -> Any:
        if isinstance(a, ad.Zero) and isinstance(b, ad.Zero):
            return b
        a, b = ad.instantiate_zeros(a), ad.instantiate_zeros(b)
        mask = lax.expand_dims(condition, range(condition.ndim, b.ndim))
        return jnp.where(mask, jnp.broadcast_to(a, b.shape), b)

    return _overwrite.bind(*arguments, operation=None), list(map(choose, *_halves(tangents[1:])))


_overwrite = _primitive("overwrite_worlds", _run_overwrite, lambda _, avals: _halves(avals[1:])[1])
batching.primitive_batchers[_overwrite] = _batch_overwrite
ad.primitive_jvps[_overwrite] = _differentiate_overwrite


def overwrite_worlds(condition: Array, new: T, old: T) -> T:
    """`old`, with the worlds where the condition holds copied from `new`. It costs only those worlds."""
    leaves, structure = jax.tree.flatten(old)
    return jax.tree.unflatten(structure, _overwrite.bind(condition, *jax.tree.leaves(new), *leaves, operation=None))
