"""Random bodies that fly about in a closed room, and their energy."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxsleep as js
from support.shape_scenes import ROCK_POINTS
from support.worlds import stack

ROOM, WALL, BODIES = 2, 0.01, 6  # half widths in m, and bodies in each room
HULLS = [js.ConvexHull(ROCK_POINTS * scale) for scale in (0.1, 0.5, 2)]


def energy(state):
    """Kinetic, and potential from z = 0."""
    body = js.get_body(state, jnp.where(state.bodies.alive, jnp.arange(len(state.bodies.alive)), -1))
    w, axis = body.orientation[:, :1], body.orientation[:, 1:]

    def turned(v, sign):
        return v + 2 * jnp.cross(axis, jnp.cross(axis, v) + sign * w * v)

    spin, center = turned(body.angular_velocity, -1), body.position + turned(body.center_of_mass, 1)
    each = body.mass * ((body.velocity**2).sum(1) / 2 - center @ state.gravity)
    each += (spin[:, :, None] * body.inertia * spin[:, None]).sum((1, 2)) / 2
    return jnp.where((body.kind == 0) & body.alive, each, 0).sum()


def energies(state, steps):
    """At the start, and after each step. For a batch the worlds come first."""
    end, after = js.rollout(state, steps, observe=energy)
    start = (jax.vmap(energy) if state.steps.ndim else energy)(state)
    return end, np.concatenate([np.asarray(start)[..., None], after], -1)


def rise(history):
    """The most by which the energy ever exceeds an earlier one, as a share of that."""
    return (history / np.minimum.accumulate(history, -1)).max(-1) - 1


def random_shape(random):
    """Between 1 cm and 1 m along each axis."""
    longest = 0.005 * 100 ** random.random()
    x, y, z = random.permutation([longest, *np.maximum(longest * 30 ** -random.random(2), 0.005)])
    shapes = js.Box((x, y, z)), js.Sphere(x), js.Capsule(min(x, z), z - min(x, z)), js.Cylinder(x, z), js.Cone(x, z)
    return (*shapes, js.Ellipsoid((x, y, z)), HULLS[random.integers(3)])[random.integers(7)]


def room(seed):
    """The last slots are the bodies. They start apart, at up to 50 m/s and 1,000 rad/s."""
    random, scene = np.random.default_rng(seed), js.Scene()
    for shape in (js.Sphere(1), js.Capsule(1, 1), js.Cylinder(1, 1), js.Cone(1, 1), js.Ellipsoid((1, 1, 1)), *HULLS):
        scene.add_shape(shape)
    sides, friction = np.r_[np.eye(3), -np.eye(3)], random.choice([0, 0.5, 1])
    walls = js.Box(np.where(sides == 0, ROOM + 2 * WALL, WALL))
    scene.add_body(walls, sides * (ROOM + WALL) + (0, 0, ROOM), kind="static", friction=friction)
    corners = random.permutation(np.indices((2, 2, 2)).reshape(3, -1).T * 2 - 1)[:BODIES]
    speed, spin, restitution = 50 * 30 ** -random.random(), 1000 * 100 ** -random.random(), random.choice([0, 0.5, 1])
    for corner in corners:
        aim, axis = (x / np.linalg.norm(x) for x in (0.3 * random.normal(size=3) - corner, random.normal(size=3)))
        motion = {"velocity": speed * random.uniform(0.5, 1) * aim, "angular_velocity": spin * random.random() * axis}
        surface = {"friction": friction, "restitution": restitution * random.choice([0.5, 1, 1])}
        scene.add_body(
            random_shape(random), corner + (0, 0, ROOM), orientation=random.normal(size=4), **motion, **surface
        )
    return scene.build()


def _watch(state):
    return energy(state), abs(state.bodies.position[-BODIES:] - jnp.array([[0.0, 0, ROOM]])).max()


def survey(seeds, steps=480):
    """For each room: the rise of its energy, how far a body got beyond its walls, and its status."""
    batch = stack([jax.device_get(room(seed)) for seed in seeds])
    end, (after, reach) = js.rollout(batch, steps, observe=_watch)
    history = np.concatenate([np.asarray(jax.vmap(energy)(batch))[:, None], after], 1)
    return rise(history), np.asarray(reach).max(1) - ROOM, np.asarray(end.status)
