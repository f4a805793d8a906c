"""Names the codes and the bits that the state's tables hold."""

import jax.numpy as jnp
from jax import Array


class Kind:
    """Names the values of `Bodies.kind`."""

    DYNAMIC, STATIC, KINEMATIC = range(3)
    NAMES = ("dynamic", "static", "kinematic")


class Health:
    """Names the values of `Bodies.health`."""

    SOUND = 0
    FROZEN = 1  # in the island of a broken body: an obstacle that nothing wakes
    BROKEN = 2  # holds a number that cannot be simulated, so it collides with nothing


class Pending:
    """Names the bits of `Bodies.pending`: the work that the next step must do for a body, even if it sleeps."""

    VISIT = 1  # take a new snapshot, and label its island anew
    REFRESH = 2  # compute its bounding box and its manifolds anew
    DISTURB = 4  # wake whatever touched it or touches it now


class PairFlag:
    """Names the bits of `Pairs.flags`."""

    LIVE = 1
    NEAR = 2  # close enough to be solved
    TOUCHING = 4  # now or by the end of the step
    HIT = 8  # the bodies collide within the step
    RESTLESS = 16  # deeply overlapped, or on a support that moves
    STALE = 32  # its manifold must be computed anew
    SENSOR = 64  # one of the two is a sensor, so the pair is never NEAR, TOUCHING or a HIT
    INSIDE = 128  # they overlap, or will within the step


class Past:
    """Names the bits of `Pairs.past`, from which events are derived."""

    MET = 1  # it was TOUCHING or INSIDE before the last step
    SENSOR = 2
    FREED = 4  # the pair was removed in the last step; the row may hold another now
    REMOVED = 8  # it was freed because one of its colliders was removed


IDLE = -2  # in `Pairs.triangle`: the row has no triangle
WATCHING = -1  # the row has no triangle, but detects when the pair has moved enough to search again


def has(bits: Array, flag: int) -> Array:
    """Returns whether any bit of `flag` is set."""
    return (bits & flag) != 0


def bits_of(*flags: tuple[Array, int]) -> Array:
    """Returns one byte with each flag set where its condition holds."""
    result = jnp.uint8(0)
    for condition, flag in flags:
        result = result | condition.astype("uint8") * flag
    return result
