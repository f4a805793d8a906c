"""Gathers what contacts need to know of each listed body into one row."""

from typing import Any

from jax import Array

from jaxsleep._geometry.kinds import bounding_radius, is_plane, width
from jaxsleep._runtime.access import only, used
from jaxsleep._runtime.kernel import Groups, kernel
from jaxsleep._runtime.lists import Rows
from jaxsleep._runtime.loop import Pass, Visit
from jaxsleep._runtime.math import (
    all_of,
    finite,
    inverse,
    nonzero,
    norm,
    reciprocal,
    rotated_tensor,
    rotation_matrix,
    select,
    symmetric,
    unit,
)
from jaxsleep._runtime.pool import Pool
from jaxsleep._state.active import world_of
from jaxsleep._state.bodies import WRITABLE
from jaxsleep._state.flags import Health, Kind
from jaxsleep._state.records import Snapshot
from jaxsleep._state.state import State, with_bodies


@kernel(
    reads={
        "body": " ".join(WRITABLE) + " residual center_of_mass inertia gravity_scale force push kind health bounds",
        "collider": "kind size friction restitution",
        "world": "gravity",
    },
    writes={"body": "health snapshot"},
)
def _snapshot(body: Any, world: Any, collider: Any) -> Groups:
    sound = body.health == Health.SOUND
    dynamic = sound & (body.kind == Kind.DYNAMIC)
    orientation = unit(body.orientation)
    rotation = rotation_matrix(orientation)
    inverse_mass = select(dynamic, reciprocal(body.mass, 0.0), 0.0)
    acceleration = world.gravity * body.gravity_scale + (body.force + body.push[:3]) * inverse_mass
    if hasattr(body, "bounds"):
        radius, least_width = body.bounds[3] + norm(body.center_of_mass - body.bounds[:3]), body.bounds[4]
        size, surface, solid = body.bounds, (0 * radius, collider.restitution), True  # see `Material`
    else:
        radius = bounding_radius(collider.kind, collider.size) + norm(body.center_of_mass)
        size, least_width = collider.size, width(collider.kind, collider.size)
        surface, solid = (collider.friction, collider.restitution), ~is_plane(collider.kind)
    snapshot = Snapshot(
        position=body.position,
        offset=body.residual + rotation @ body.center_of_mass,
        orientation=orientation,
        velocity=select(sound, body.velocity, 0.0),
        spin=select(sound, body.angular_velocity, 0.0),
        acceleration=select(dynamic, acceleration, 0.0),
        inverse_inertia=rotated_tensor(rotation, inverse(symmetric(body.inertia))) * inverse_mass,
        inverse_mass=inverse_mass,
        radius=radius,
        width=least_width,
        friction=surface[0],
        restitution=surface[1],
    )
    # Comparisons swallow NaN, so the inputs are tested as well as the results.
    inputs = body.orientation, body.mass, body.inertia, body.push, size
    valid = nonzero(orientation), body.mass > 0, ~dynamic | solid
    usable = finite((snapshot, inputs)) & all_of(valid)
    return {"body": {"health": select(usable, body.health, Health.BROKEN), "snapshot": snapshot.pack()}}


def take_snapshots(worlds: State, pool: Pool, bodies: Rows) -> State:
    """Writes the snapshot of each listed body, and marks a body as broken if its values are not finite or valid."""

    def locate(bodies: Rows, k: Array, _: Array) -> Visit:
        rows = bodies.chunk(k)
        world = world_of(rows, pool.slots)
        return Visit(
            {"body": rows, "collider": only(used(rows), rows + world * (pool.parts - pool.slots)), "world": world}
        )

    step = Pass.over(bodies, _snapshot, locate, bodies, grain=pool.grain(16))
    changed = pool.for_each(step, body=worlds.bodies.tables(), collider=worlds.colliders.tables(), world=vars(worlds))
    return with_bodies(worlds, **changed["body"])
