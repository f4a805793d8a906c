"""Vectorises a function of one row over many lanes. The function is traced once, on scalars."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxsleep._runtime.codegen.program import ScalarProgram
from jaxsleep._runtime.kernel import Groups, Kernel, floats, is_float, merged
from jaxsleep._runtime.math import Vec, nest, wide_floats
from jaxsleep._runtime.primitives.calls import ArrayBinding, KernelCall, numbered

T = TypeVar("T")
Layout = dict[str, int]  # the lane axis of each group; 0 for a group that is not listed


def _trace(function: Callable[[list[Any]], Any], dtypes: Any) -> tuple[ScalarProgram, Any]:
    """Traces a function to a program. Also returns its result pytree, with each leaf replaced by its output number."""
    structures = []

    def flat(scalars: list[Any]) -> list[Any]:
        results, structure = jax.tree.flatten(function(scalars))
        structures.append(structure)
        return results

    program = ScalarProgram.trace(flat, dtypes)
    return program, jax.tree.unflatten(structures[0], range(len(program.outputs)))


@functools.cache
def _function_call(
    function: Any, options: tuple[Any, ...], structure: Any, dtypes: Any, x64: bool
) -> tuple[KernelCall, Any]:
    program, places = _trace(lambda scalars: function(*options, *jax.tree.unflatten(structure, scalars)), dtypes)
    results = numbered(ArrayBinding(0, program.dtypes[number]) for number in program.outputs)
    return KernelCall(program, numbered(ArrayBinding(0, dtype) for dtype in dtypes), results), jax.tree.structure(
        places
    )


def fused(function: Callable[..., T], *arguments: Any, options: tuple[Any, ...] = ()) -> T:
    """Evaluates `function(*options, *arguments)` elementwise, as one fused loop.

    The arguments are pytrees of arrays that broadcast against each other. The options are static.
    """
    leaves, structure = jax.tree.flatten(arguments)
    arrays = [x if isinstance(x, Array) else jnp.asarray(x) for x in leaves]
    call, results = _function_call(function, options, structure, tuple(x.dtype for x in arrays), wide_floats())
    lanes = lax.broadcast_shapes(*{x.shape for x in arrays})
    return results.unflatten(call(lanes, [x if x.shape == lanes else jnp.broadcast_to(x, lanes) for x in arrays]))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attached(function: Callable[..., list[Array]], values: list[Array], arrays: list[Array]) -> list[Array]:
    return values


def _attached_jvp(function: Callable[..., list[Array]], primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
    (values, arrays), (_, changes) = primals, tangents
    moved = [i for i, x in enumerate(changes) if is_float(arrays[i]) and not isinstance(x, SymbolicZero)]

    def of_moved(*new: Array) -> list[Array]:
        return function(list((dict(enumerate(arrays)) | dict(zip(moved, new, strict=True))).values()))

    return _attached(function, values, arrays), jax.jvp(
        of_moved, [arrays[i] for i in moved], [changes[i] for i in moved]
    )[1]


_attached.defjvp(_attached_jvp, symbolic_zeros=True)


def with_derivative(function: Callable[..., T], options: tuple[Any, ...], values: T, *arguments: Any) -> T:
    """Returns the float `values`, with the JVP of `function(*options, *arguments)` attached as a custom rule.

    The function is traced only under differentiation.
    """
    (arrays, structure), (flat, like) = jax.tree.flatten(jax.tree.map(jnp.asarray, arguments)), jax.tree.flatten(values)

    def exact(arrays: list[Array]) -> list[Array]:
        results = jax.tree.leaves(fused(function, *jax.tree.unflatten(structure, arrays), options=options))
        return [jnp.broadcast_to(x, shape) for x, shape in zip(results, shapes, strict=True)]

    shapes = [x.shape for x in flat]
    return jax.tree.unflatten(like, _attached(exact, flat, arrays))


def _shape_of(value: Any) -> tuple[int, ...]:
    return (len(value), *_shape_of(value[0])) if isinstance(value, Vec | tuple | list) else ()


@functools.cache
def _kernel_program(kernel: Kernel, structure: Any, columns: Any, dtypes: Any, x64: bool) -> tuple[ScalarProgram, Any]:
    def run(scalars: list[Any]) -> Groups:
        each = iter(scalars)
        return kernel(jax.tree.unflatten(structure, [nest(each, shape) for shape in columns]))

    return _trace(run, [dtype for dtype, shape in zip(dtypes, columns, strict=True) for _ in np.ndindex(*shape)])


def _apply_to_columns(kernel: Kernel, layout: Layout, groups: Groups) -> Groups:
    def binding(key: str, dtype: Any, columns: tuple[int, ...]) -> ArrayBinding:
        return ArrayBinding(0, dtype, columns, layout.get(key, 0) % (len(columns) + 1))

    arrays, structure = jax.tree.flatten(groups)
    keys = [key for key in sorted(groups) for _ in groups[key]]
    axes = [layout.get(key, 0) % x.ndim for key, x in zip(keys, arrays, strict=True)]
    columns = tuple(x.shape[:axis] + x.shape[axis + 1 :] for x, axis in zip(arrays, axes, strict=True))
    dtypes = tuple(x.dtype for x in arrays)
    program, places = _kernel_program(kernel, structure, columns, dtypes, wide_floats())
    named = [(key, name, value) for key, group in sorted(places.items()) for name, value in sorted(group.items())]
    results = (
        binding(key, program.dtypes[program.outputs[jax.tree.leaves(x)[0]]], _shape_of(x)) for key, _, x in named
    )
    call = KernelCall(program, numbered(map(binding, keys, dtypes, columns)), numbered(results))
    new: Groups = {key: {} for key in places}
    for (key, name, _), x in zip(named, call((arrays[0].shape[axes[0]],), arrays), strict=True):
        new[key][name] = x
    return new


@functools.partial(jax.jit, static_argnums=(0, 2))
def _run_whole(kernel: Kernel, groups: Groups, reverse: bool) -> Groups:
    return kernel(groups, reverse)


def apply(kernel: Kernel, layout: Layout, groups: Groups, reverse: bool = False) -> Groups:
    """Runs a kernel on every lane of gathered rows. `reverse` says that the call is inside a VJP."""
    if kernel.whole:
        return _run_whole(kernel, groups, reverse and kernel.loops)
    if not kernel.elementwise:
        return _apply_to_columns(kernel, layout, groups)
    shape = jax.tree.leaves(groups)[0].shape
    return jax.tree.map(lambda x: x.reshape(shape), _apply_to_columns(kernel, {}, jax.tree.map(jnp.ravel, groups)))


def pull_back(kernel: Kernel, layout: Layout, groups: Groups, cotangents: Groups) -> Groups:
    """Computes the VJP of `apply` with respect to the float inputs."""
    _, pull = jax.vjp(lambda moved: floats(apply(kernel, layout, merged(groups, moved), True)), floats(groups))
    return pull(cotangents)[0]
