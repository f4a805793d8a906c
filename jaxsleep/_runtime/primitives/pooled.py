"""Defines the primitive for a function f(x) of all worlds at once, with its batching, JVP and transpose rules."""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad, batching

from jaxsleep._runtime.kernel import is_float
from jaxsleep._runtime.pool import Mode
from jaxsleep._runtime.primitives.make import fold_into_worlds, make_primitive
from jaxsleep._runtime.primitives.template import Template, name_of

T = TypeVar("T")


def _no_tangent(x: Array) -> Any:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


class _Form(enum.Enum):
    """Says whether the primitive computes f or one of its derivatives."""

    PLAIN = "f(x)"
    JVP = "f'(x) v"
    VJP = "f'(x)ᵀ c"
    JVP_OF_JVP = "f''(x)[v, w] + f'(x) u"
    JVP_OF_VJP = "f''(x)[w]ᵀ c + f'(x)ᵀ u"


# Each form has a prefix for the compilation message, and its modes of differentiation from the innermost.
_DERIVATIVES = {
    _Form.PLAIN: ("", ()),
    _Form.JVP: ("the forward derivative of ", ("forward",)),
    _Form.VJP: ("the gradient of ", ("reverse",)),
    _Form.JVP_OF_JVP: ("a second derivative of ", ("forward", "forward")),
    _Form.JVP_OF_VJP: ("a second derivative of ", ("reverse", "forward")),
}


@dataclasses.dataclass(frozen=True)
class _PooledOperation:
    """Holds the static parameters of the primitive.

    The operands are the leaves of x, and then the float leaves of each tangent or cotangent vector. A first derivative
    is linear in its vector, and a second derivative in its last two.
    """

    function: Callable[..., Any]
    template: Callable[..., Template]
    derivative: Callable[..., Any] | None
    structure: Any  # treedef of x, which is (worlds, notes)
    rank: int  # rank of the first leaf of x, without its world axes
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


def _run(
    native: bool, operation: _PooledOperation, arguments: Sequence[Array], restore: Any = lambda tree: tree
) -> list[Array]:
    (leaves, vectors), reverse = operation.split(arguments), operation.form in (_Form.VJP, _Form.JVP_OF_VJP)

    def tree_of(x: Sequence[Array]) -> tuple[Any, Any]:
        return restore(operation.structure.unflatten(operation.with_floats(leaves, x)))

    def call(mode: Mode, x: Sequence[Array]) -> list[Array]:
        return jax.tree.leaves(operation.function(tree_of(x)[0], notes, mode))

    def moved(x: list[Array]) -> list[Array]:
        return operation.floats(call(Mode(native, derivative=True, taped=reverse), x))

    def derivative(x: list[Array], vector: list[Array]) -> list[Array]:
        if operation.derivative is not None:
            result = operation.derivative(tree_of(x)[0], notes, Mode(native), tree_of(vector)[0], reverse)
            return operation.floats(jax.tree.leaves((result, notes)))
        return jax.vjp(moved, x)[1](vector)[0] if reverse else jax.jvp(moved, (x,), (vector,))[1]

    notes = tree_of(x := operation.floats(leaves))[1]
    if not vectors:
        return call(Mode(native), x)
    return derivative(x, *vectors) if len(vectors) == 1 else jax.jvp(derivative, (x, vectors[0]), (*vectors[1:],))[1]


def _outputs(*avals: Any, operation: _PooledOperation) -> Sequence[Any]:
    leaves, vectors = operation.split(avals)
    return operation.floats(leaves) if vectors else leaves


def _rotated(items: Sequence[T], shift: int) -> list[T]:
    return [*items[-shift:], *items[:-shift]]


def _lower_native(*arguments: Array, operation: _PooledOperation) -> list[Array]:
    (leaves, vectors), (title, modes) = operation.split(arguments), _DERIVATIVES[operation.form]
    axes = leaves[0].ndim - operation.rank
    if not (worlds := math.prod(leaves[0].shape[:axes])):
        return list(_outputs(*arguments, operation=operation))
    flat = [jax.ShapeDtypeStruct((worlds, *x.shape[axes:]), x.dtype) for x in leaves]
    template = operation.template(*operation.structure.unflatten(flat), modes)
    shapes = [*template.shapes, *operation.floats(template.shapes) * len(vectors)]
    # The results overwrite the leaves, or else the last vector, which is moved to the front for that.
    last = len(vectors[-1]) if vectors else 0
    groups = template.groups._replace(flags=None if template.groups.flags is None else template.groups.flags + last)
    return template._replace(title=template.title and title + template.title, groups=groups).run(
        lambda x, shared: _run(True, operation, _rotated(x, -last), lambda tree: template.restore(tree, shared)),
        (name_of(operation.function), operation.form.name),
        _rotated(arguments, last),
        _rotated(shapes, last),
        last if vectors else len(leaves),
    )


def _jvp(arguments: Sequence[Array], tangents: Sequence[Any], operation: _PooledOperation) -> tuple[Any, Any]:
    (leaves, vectors), (moved, moved_vectors) = operation.split(arguments), operation.split(tangents)
    moved = operation.floats(moved)
    if not vectors:
        first_note = operation.structure.children()[0].num_leaves
        results = operation.bind(_Form.PLAIN, leaves)
        pushed = operation.bind(_Form.JVP, [*leaves[:first_note], *results[first_note:]], moved)
        return results, operation.with_floats([_no_tangent(x) for x in results], pushed)
    if len(vectors) > 1:
        raise NotImplementedError("jaxsleep has first and second derivatives, up to jax.hessian, but no third ones.")
    results = operation.bind(operation.form, leaves, *vectors)
    if all(isinstance(x, ad.Zero) for x in moved):
        return results, operation.bind(operation.form, leaves, *moved_vectors)
    second = _Form.JVP_OF_JVP if operation.form is _Form.JVP else _Form.JVP_OF_VJP
    return results, operation.bind(second, leaves, *vectors, moved, *moved_vectors)


def _transpose(cotangents: Sequence[Any], *arguments: Any, operation: _PooledOperation) -> list[Any]:
    leaves, vectors = operation.split(arguments)
    forward = operation.form in (_Form.JVP, _Form.JVP_OF_JVP)
    pulled = operation.bind(_Form.VJP if forward else _Form.JVP, leaves, cotangents)
    if len(vectors) > 1:  # a Hessian is symmetric
        pair = (cotangents, vectors[0]) if forward else (vectors[0], cotangents)
        pulled = operation.bind(_Form.JVP_OF_VJP, leaves, *pair, list(map(jnp.zeros_like, vectors[0]))) + pulled
    padded = [*[None] * (len(arguments) - len(pulled)), *pulled]
    return [x if ad.is_undefined_primal(old) else None for x, old in zip(padded, arguments, strict=True)]


_pooled = make_primitive("pooled", _outputs, lambda *x, operation: _run(False, operation, x), _lower_native)
batching.primitive_batchers[_pooled] = functools.partial(fold_into_worlds, _pooled)
ad.primitive_jvps[_pooled] = _jvp
ad.primitive_transposes[_pooled] = _transpose


def pooled(
    function: Callable[[T, Any, Mode], tuple[T, Any]],
    template: Callable[..., Template],
    axes: int,
    worlds: T,
    notes: Any,
    derivative: Callable[[T, Any, Mode, T, bool], T] | None = None,
) -> tuple[T, Any]:
    """Calls `function(worlds, notes, mode)` once for all worlds of the enclosing `vmap`s, or once per group of them.

    All leaves start with `axes` world axes. The function returns the worlds and the notes, with their shapes unchanged.
    The notes are integers or booleans, and a derivative gets them as the function returned them.

    `derivative(worlds, notes, mode, vector, reverse)` replaces JAX's own JVP and VJP of the function. Its vector and
    its result look like the worlds, but only their floats have a meaning.

    `template(worlds, notes, modes)` gets their types, with one world axis, and the modes that `_DERIVATIVES` lists.
    """
    leaves, structure = jax.tree.flatten((worlds, notes))
    operation = _PooledOperation(
        function, template, derivative, structure, leaves[0].ndim - axes, tuple(map(is_float, leaves)), _Form.PLAIN
    )
    return jax.tree.unflatten(structure, operation.bind(_Form.PLAIN, leaves))
