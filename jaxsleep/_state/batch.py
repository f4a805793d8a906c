"""Makes batches of worlds, chooses among them, and maps a function of one world over them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsleep._base.config import whole_number
from jaxsleep._runtime.primitives import eager
from jaxsleep._runtime.primitives.overwrite import overwrite_worlds
from jaxsleep._state.state import State, batch_shape, check_state


def each_world(function: Callable[..., Any], state: State, *shared: Any) -> Any:
    """Calls `function(world, *shared)` for every world of a state. The world axes come first in the result."""
    for _ in batch_shape(state):
        function = jax.vmap(function, (0, *[None] * len(shared)))
    return function(state, *shared)


def per_world(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a function of one world, so that it also takes a batch."""
    return eager.jit(functools.wraps(function)(functools.partial(each_world, function)))


@functools.partial(jax.jit, static_argnums=1)
def _replicate(state: State, worlds: int) -> State:
    return jax.tree.map(lambda x: lax.broadcast(x, (worlds,)), state)


def replicate(state: State, worlds: int) -> State:
    """Returns a batch of identical worlds, along a new first axis of every leaf."""
    check_state(state)
    return _replicate(state, whole_number("worlds", worlds, 1))


def _world_shapes(state: State) -> dict[str, Any]:
    axes = len(batch_shape(state))
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path): (jnp.shape(x)[axes:], jnp.result_type(x)) for path, x in leaves}


@jax.jit
def _where(condition: jax.Array, a: State, b: State) -> State:
    batch = max(condition.shape, batch_shape(a), batch_shape(b), key=len)
    condition = jnp.broadcast_to(condition, batch)
    if batch_shape(b) != batch:
        condition, a, b = ~condition, b, a
    if batch_shape(b) != batch:
        b = jax.tree.map(lambda x: lax.broadcast(x, batch), b)
    return overwrite_worlds(condition, a, b)


def where(condition: Any, a: State, b: State) -> State:
    """Takes each world from `a` where the condition holds, and from `b` elsewhere. Either may be a single world.

    Inside `jit` it costs only the worlds taken from `a`, as in `where(done, initial, state)`.
    """
    check_state(a)
    check_state(b)
    condition = jnp.asarray(condition)
    if condition.dtype != bool:
        raise TypeError(f"condition must be True or False for each world, got dtype {condition.dtype}")
    if len({condition.shape, batch_shape(a), batch_shape(b)} - {()}) > 1:
        shapes = f"{condition.shape}, {batch_shape(a)} and {batch_shape(b)}"
        raise ValueError(f"condition, a and b must have the same worlds, or none, but have {shapes}")
    if a.static != b.static:
        raise ValueError(
            "a and b must have the same names, kinds of shape, hulls, meshes, hooks, solver_substeps and friction_mix"
        )
    first, second = _world_shapes(a), _world_shapes(b)
    if unlike := sorted(key for key in first | second if first.get(key) != second.get(key)):
        raise ValueError(
            f"a and b differ in the shape or type of state{unlike[0]}. Give both the same capacity and user."
        )
    return _where(condition, a, b)
