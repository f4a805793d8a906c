"""Questions about the geometry of a state. They read the present poses, and wake nothing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsleep._batch import per_world
from jaxsleep._edits.handles import Body, look_up, select_bodies
from jaxsleep._geometry.distance import signed_distance
from jaxsleep._math import Vec, columns, compose, conjugate, rotation_matrix, select, unit, unrotate
from jaxsleep._pool.access import take
from jaxsleep._state import State, check_state


@per_world
def _distance(state: State, a: Body, b: Body) -> Array:
    def between(slots: Array) -> Array:
        kinds = take(state.colliders.kind, slots)
        slots = jnp.where(kinds[0] > kinds[1], slots[::-1], slots)
        position, orientation, sizes = (
            Vec(map(columns, take(table, slots)))
            for table in (state.bodies.position, state.bodies.orientation, state.colliders.size)
        )
        first, second = map(unit, orientation)
        rotation, center = (
            rotation_matrix(compose(conjugate(first), second)),
            unrotate(first, position[1] - position[0]),
        )
        return signed_distance(Vec(take(state.colliders.kind, slots)), sizes, rotation, center)

    slots = jnp.stack([a.index, b.index], -1).reshape(-1, 2)
    return select(look_up(state, a)[0] & look_up(state, b)[0], jax.vmap(between)(slots).reshape(a.index.shape), 0.0)


def distance(state: State, a: Any, b: Any) -> Array:
    """The signed distance in metres between the surfaces of two bodies: their gap, or minus the depth of their overlap.

    It is exact and differentiable at any range, so a loss can pull bodies together before they touch. Several bodies
    in `a` and `b` broadcast against each other. Index -1 gives zero.
    """
    check_state(state)
    first, second = (select_bodies(state, body, masks=False) for body in (a, b))
    try:
        shape = np.broadcast_shapes(first.shape, second.shape)
    except ValueError:
        raise ValueError(
            f"a and b must broadcast against each other, but have shapes {first.shape} and {second.shape}. "
            "For all pairs, pass a[:, None]."
        ) from None

    def spread(handle: Body, own: tuple[int, ...]) -> Body:
        return jax.tree.map(lambda x: jnp.broadcast_to(x.reshape(own), shape), handle)

    return _distance(state, spread(first.handle, first.shape), spread(second.handle, second.shape))
