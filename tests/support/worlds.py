"""Scenes for the tests. Nearly all are padded to one size with one set of shapes, so that they share a compilation."""

import jax
import numpy as np
from scipy.spatial.transform import Rotation

import jaxsleep as js

G = 9.81
SLOTS = 24
CUBE = js.Box((0.1, 0.1, 0.1))
CRATE = js.Box((0.5, 0.5, 0.5))
NO_SLEEP = js.Sleep(enabled=False)
ALL_SHAPES = (js.Plane(), CUBE, js.Sphere(0.1), js.Capsule(0.05, 0.1))


class World:
    """A scene whose slot 0 is the ground, unless `ground` is None; otherwise that is the ground's friction."""

    def __init__(self, ground=0.5, normal=(0, 0, 1), slots=SLOTS, contacts=None, shapes=ALL_SHAPES, **settings):
        self.settings, self.slots, self.contacts, self.shapes, self.bodies = settings, slots, contacts, shapes, []
        if ground is not None:
            self.add(js.Plane(normal), (0, 0, 0), friction=ground)

    @property
    def count(self):
        return sum(len(np.reshape(position, (-1, 3))) for _, position, _ in self.bodies)

    def add(self, shape, position, **keywords):
        first = self.count
        self.bodies.append((shape, position, keywords))
        return first if np.ndim(position) == 1 else np.arange(first, self.count)

    def cube(self, position=(0, 0, 0.1), **keywords):
        return self.add(CUBE, position, **{"mass": 1} | keywords)

    def character(self, shape, position, **keywords):
        return self.add(shape, position, character=True, **keywords)

    def spare_colliders(self):
        return 0

    def build(self):
        return self.scene(self.spare_colliders()).build()

    def scene(self, spare_colliders, **capacity):
        spares = {"spare_bodies": self.slots - self.count, "spare_colliders": spare_colliders}
        scene = js.Scene(**self.settings, capacity=js.Capacity(**spares, **{"contacts": self.contacts} | capacity))
        for shape in self.shapes:
            scene.add_shape(shape)
        for shape, position, keywords in self.bodies:
            keywords = dict(keywords)
            (scene.add_character if keywords.pop("character", False) else scene.add_body)(shape, position, **keywords)
        return scene


def one_cube(ground=0.5, position=(0, 0, 0.1), settings=None, **keywords):
    """The cube is in slot 1."""
    world = World(ground, **settings or {})
    world.cube(position, **{"friction": ground} | keywords)
    return world.build()


def turn(axis, degrees):
    return Rotation.from_euler(axis, degrees, degrees=True).as_quat(scalar_first=True)


def slope(degrees):
    """The normal and the uphill direction of a slope that rises along x, and the orientation of a cube on it."""
    angle = np.radians(degrees)
    return (
        np.array([-np.sin(angle), 0, np.cos(angle)]),
        np.array([np.cos(angle), 0, np.sin(angle)]),
        turn("y", -degrees),
    )


def cube_on_slope(degrees, friction, speed=0, **settings):
    normal, uphill, orientation = slope(degrees)
    world = World(friction, normal, **settings)
    world.cube(0.1 * normal, orientation=orientation, friction=friction, velocity=speed * uphill)
    return world.build(), uphill


TOWER_BOXES, BALL, STRUCK = np.arange(1, 21), 21, np.arange(6, 11)


def towers(can_sleep=True, **settings):
    world = World(0.7, **settings)
    spots = np.array([(0.5 * k - 0.75, 0, 0.05 + 0.1005 * i) for k in range(4) for i in range(5)])
    world.add(js.Box((0.05, 0.05, 0.05)), spots, friction=0.7, can_sleep=can_sleep)
    world.add(js.Sphere(0.08), (-0.25, -1.6, 0.08), density=3000, friction=0.3)
    return world.build()


STACKS, PILLAR, RIDER = np.arange(1, 10).reshape(3, 3), 10, 11


def crates(**settings):
    world = World(None, dt=1 / 60, gravity=(0, -G, 0), **settings)
    world.add(js.Box((20, 0.5, 20)), (0, -0.5, 0), kind="static")
    world.add(CRATE, [(3 * k - 3, 0.55 + 1.02 * i, 0) for k in range(3) for i in range(3)], mass=1)
    world.add(js.Box((1, 2, 1)), (0, 2, -5), kind="static")
    world.add(CRATE, (0, 4.55, -5), mass=1)
    return world.build()


def replaced(state, name, index, value):
    return state.replace(bodies=state.bodies.replace(**{name: getattr(state.bodies, name).at[index].set(value)}))


def run(state, seconds):
    return js.advance(state, round(seconds / float(state.dt)))


def history(state, steps, every=1):
    """The public body fields after every few steps, as NumPy arrays. Needs no compilation of its own."""
    frames = []
    for _ in range(steps // every):
        state = js.advance(state, every)
        frames.append(
            {
                name: np.asarray(getattr(state.bodies, name))
                for name in ("position", "orientation", "velocity", "angular_velocity", "awake")
            }
        )
    return state, jax.tree.map(lambda *x: np.stack(x), *frames)


def position(state, body):
    return np.asarray(state.bodies.position)[body]


def velocity(state, body):
    return np.asarray(state.bodies.velocity)[body]


def awake(state):
    return set(np.flatnonzero(state.bodies.awake).tolist())


def same_bits(a, b):
    return jax.tree.all(jax.tree.map(lambda x, y: np.asarray(x).tobytes() == np.asarray(y).tobytes(), a, b))


def poses(state, bodies=slice(None)):
    return np.asarray(state.bodies.position)[bodies], np.asarray(state.bodies.orientation)[bodies]


def stack(states):
    return jax.tree.map(lambda *x: jax.numpy.asarray(np.stack(x)), *states)


def world_at(batch, index):
    return jax.tree.map(lambda x: jax.numpy.asarray(np.asarray(x)[index]), batch)
