"""Gives values that were found without derivatives those of a function that is written for one lane.

Left to JAX, the derivative of a long scalar function is one huge elementwise expression. XLA's CPU backend compiles
that slowly, and on jax 0.10 may repeat its shared terms so often that it never finishes. So each lane's Jacobian is
computed in the loops of `lanes`, and the tangents meet only that matrix. This works in both modes and to any order.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxsleep._pool.derivatives import pulled_back
from jaxsleep._pool.kernel import is_float
from jaxsleep._pool.lanes import program_of, run_program
from jaxsleep._pool.program import Program

T = TypeVar("T")


@functools.cache
def _backward(program: Program, inputs: tuple[int, ...]) -> Program:
    """`pulled_back`, to these inputs only."""
    floats = [i for i in range(program.inputs) if jnp.issubdtype(program.dtypes[i], jnp.floating)]
    whole = pulled_back(program)
    return whole.returning([whole.outputs[floats.index(i)] for i in inputs])


@functools.partial(jax.jit, static_argnums=0)
def _run(program: Program, arrays: list[Array]) -> list[Array]:
    cpu, other = (functools.partial(run_program, program, cpu) for cpu in (True, False))
    return lax.platform_dependent(arrays, cpu=cpu, default=other)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attached(program: Callable[[], Program], values: list[Array], arrays: list[Array]) -> list[Array]:
    return values


def _attached_jvp(program: Callable[[], Program], primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
    (values, arrays), (_, changes) = primals, tangents
    moving = tuple(i for i, x in enumerate(changes) if is_float(arrays[i]) and not isinstance(x, SymbolicZero))
    if not moving:
        return _attached(program, values, arrays), list(map(jnp.zeros_like, values))
    # A new leading axis of lanes pulls back one result each.
    backward, shape = _backward(program(), moving), values[0].shape
    seeds = np.eye(len(values), dtype=values[0].dtype).reshape(len(values), -1, *[1] * len(shape))
    inputs = [jnp.broadcast_to(x, (len(values), *shape)) for x in (*arrays, *seeds)]
    jacobian = jnp.stack(_attached(lambda: backward, _run(backward, lax.stop_gradient(inputs)), inputs))
    change = jnp.stack([jnp.broadcast_to(changes[i], shape) for i in moving])
    return _attached(program, values, arrays), list((jacobian * change[:, None]).sum(0))


_attached.defjvp(_attached_jvp, symbolic_zeros=True)


def with_derivative(function: Callable[..., T], options: tuple[Any, ...], values: T, *arguments: Any) -> T:
    """Float `values`, with the derivative of `function(*options, *arguments)`, which a plain run never traces."""
    (arrays, structure), (flat, like) = jax.tree.flatten(jax.tree.map(jnp.asarray, arguments)), jax.tree.flatten(values)
    dtypes = tuple(x.dtype for x in arrays)
    return jax.tree.unflatten(
        like, _attached(lambda: program_of(function, options, structure, dtypes)[0], flat, arrays)
    )


def fused(function: Callable[..., T], *arguments: Any) -> T:
    """A function of one lane as one loop, for arrays that broadcast. Its results are floats, and have derivatives."""
    arrays, structure = jax.tree.flatten(arguments)
    program, results = program_of(function, (), structure, tuple(x.dtype for x in arrays))
    return results.unflatten(_attached(lambda: program, _run(program, lax.stop_gradient(arrays)), arrays))[0]
