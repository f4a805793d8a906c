"""One scene with a station for each behaviour of joints, built with impulses and again with reduced coordinates.

The stations stand apart, so one compilation and one run serve all tests.
"""

import functools
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxsleep as js

G, DT = 9.81, 1 / 240
CUBE, BALL, BEAD = js.Box((0.1, 0.1, 0.1)), js.Sphere(0.05), js.Sphere(0.02)
Y, Z = (0, 1, 0), (0, 0, 1)
LINKS, LINK_MASS, LOAD = 8, 0.1, 100.0
both_ways = pytest.mark.parametrize("reduced", [False, True], ids=["impulses", "reduced"])


class Station:
    """Positions are given from its own origin on the ground."""

    def __init__(self, scene, origin, reduced):
        self.scene, self.origin, self.reduced, self.bodies, self.joints = scene, np.array(origin), reduced, [], []

    def body(self, shape, position, **keywords):
        self.bodies.append(self.scene.add_body(shape, self.origin + position, **{"mass": 1} | keywords))
        return self.bodies[-1]

    def join(self, joint, parent, child, anchor, **keywords):
        anchor = self.origin + anchor
        self.joints.append(self.scene.add_joint(joint, parent, child, anchor=anchor, reduced=self.reduced, **keywords))

    def hung(self, joint, position=(0, 0, 2), shape=CUBE, **keywords):
        self.join(joint, None, self.body(shape, position, **keywords), (0, 0, 2))

    def place(self, state, body=-1):
        return np.asarray(state.bodies.position)[..., self.bodies[body].index, :] - self.origin

    def awake(self, state):
        return np.asarray(state.bodies.awake)[..., [body.index for body in self.bodies]]


def swung(degrees):
    return np.sin(np.radians(degrees)), 0, 2 - np.cos(np.radians(degrees))


def chain(station, direction):
    top, parent = np.array([0, 0, 3.0]), None
    for i in range(LINKS + 1):
        last = i == LINKS
        link = station.body(
            CUBE if last else BEAD,
            top + np.multiply(direction, 0.1 * i + (0.15 if last else 0.05)),
            mass=LOAD if last else LINK_MASS,
        )
        station.join(js.BallJoint(), parent, link, top + np.multiply(direction, 0.1 * i))
        parent = link


def arm(station, base=None):
    upper, lower = station.body(BALL, (0.25, 0, 1)), station.body(BALL, (0.75, 0, 1))
    for parent, child, x in ((base, upper, 0), (upper, lower, 0.5)):
        station.join(js.HingeJoint(Y, motor=js.Motor(stiffness=2000, damping=100)), parent, child, (x, 0, 1))


def pair(station, **keywords):
    station.join(
        js.HingeJoint(Z),
        station.body(CUBE, (0, 0, 2), **keywords),
        station.body(CUBE, (0.4, 0, 2), **keywords),
        (0.2, 0, 2),
    )


def parallelogram(station):
    """It swings like a pendulum whose bob does not turn."""
    lean = np.array(swung(10)) - (0, 0, 2)
    bar = station.body(CUBE, (0.25, 0, 2) + lean, mass=100)
    for top in np.array([(0, 0, 2), (0.5, 0, 2)]):
        rod = station.body(BEAD, top + lean / 2, mass=0.1)
        station.join(js.HingeJoint(Y), None, rod, top)
        station.join(js.HingeJoint(Y), rod, bar, top + lean)


def strung(station, joint, position):
    station.hung(joint, position, BALL)


def cart(station):
    body = station.body(js.Box((0.3, 0.1, 0.03)), (0, 0, 0.1), mass=4)
    for at in [(x, y, 0.1) for x in (-0.2, 0.2) for y in (-0.22, 0.22)]:
        station.join(
            js.HingeJoint(Y, motor=js.Motor(damping=20, max_force=2)), body, station.body(js.Sphere(0.1), at), at
        )


def scales(station):
    station.hung(js.SliderJoint(Z, stiffness=500, damping=60), gravity_scale=0)
    station.body(CUBE, (0, 0, 2.2), mass=2)


def jaws(station):
    """The second link folds onto the first through a third, and is stopped by it."""
    first = station.body(CUBE, (0, 0, 2))
    elbow, second = station.body(BEAD, (0.5, 0, 2.2)), station.body(CUBE, (0, 0, 2.25))
    station.join(js.FixedJoint(), None, first, (0, 0, 2))
    station.join(js.FixedJoint(), first, elbow, (0.5, 0, 2.2))
    station.join(js.HingeJoint(Y), elbow, second, (0.5, 0, 2.2))


def struck(station):
    station.hung(js.HingeJoint(Y), (0, 0, 1), BALL, restitution=1, friction=0)
    station.body(BALL, (-0.31, 0, 1), velocity=(2, 0, 0), gravity_scale=0, friction=0)


STATIONS = {
    "pendulum": lambda s: s.hung(js.HingeJoint(Y), swung(10), BALL),
    "wide pendulum": lambda s: s.hung(js.HingeJoint(Y), swung(90), BALL),
    "cone": lambda s: s.hung(
        js.BallJoint(),
        swung(30),
        BALL,
        velocity=(0, np.sqrt(G * 0.5 * np.tan(np.pi / 6)), 0),
        angular_velocity=(0, 0, np.sqrt(G / np.cos(np.pi / 6))),
    ),
    "hanging": lambda s: s.hung(js.BallJoint(), (0, 0, 1.5)),
    "bracket": lambda s: s.hung(js.FixedJoint(), (0.5, 0, 2), mass=2),
    "hinge limit": lambda s: s.hung(js.HingeJoint(Y, limits=(-0.3, 0.3)), (0.5, 0, 2), gravity_scale=10),
    "slider limit": lambda s: s.hung(js.SliderJoint(Z, limits=(-0.2, 0.2)), gravity_scale=10),
    "ball limit": lambda s: s.hung(js.BallJoint(limits=(0, 0.4), damping=0.5), (0.3, 0.3, 2)),
    "spring": lambda s: s.hung(js.SliderJoint(Z, stiffness=100)),
    "armature": lambda s: s.hung(js.SliderJoint(Z, stiffness=100, armature=3)),
    "damper": lambda s: s.hung(js.SliderJoint(Z, damping=100)),
    "holding": lambda s: s.hung(js.SliderJoint(Z, friction=12)),
    "slipping": lambda s: s.hung(js.SliderJoint(Z, friction=9)),
    "weak motor": lambda s: s.hung(js.SliderJoint(Z, motor=js.Motor(stiffness=1e5, damping=1e3, max_force=9))),
    "wheel": lambda s: s.hung(js.HingeJoint((-1, 2, 2), motor=js.Motor(damping=1000, max_force=0.1))),
    "gimbal": lambda s: s.hung(js.BallJoint(motor=js.Motor(stiffness=10, damping=1))),
    "rod": lambda s: strung(s, js.DistanceJoint(), swung(10)),
    "rope": lambda s: strung(s, js.DistanceJoint(limits=(0, 1)), (0, 0, 1.5)),
    "bungee": lambda s: strung(s, js.DistanceJoint(length=0.8, stiffness=100, damping=10), (0, 0, 1.5)),
    "chain": lambda s: chain(s, (0, 0, -1)),
    "swinging chain": lambda s: chain(s, (np.sin(1), 0, -np.cos(1))),
    "arm": arm,
    "carried arm": lambda s: arm(s, s.body(CUBE, (0, 0, 0.7), kind="kinematic")),
    "pair": lambda s: pair(s, gravity_scale=0),
    "parallelogram": parallelogram,
    "cart": cart,
    "scales": scales,
    "jaws": jaws,
    "struck": struck,
}


@functools.cache
def workshop():
    scene, stations = js.Scene(capacity=js.Capacity(spare_bodies=1, contacts=200)), {}
    scene.add_ground(friction=1)
    for row, (name, build) in enumerate(STATIONS.items()):
        for reduced in (False, True):
            build(stations.setdefault((name, reduced), Station(scene, (0, 2.0 * (2 * row + reduced) - 56, 0), reduced)))
    scene.add_site(stations["wide pendulum", True].bodies[0], (0.1, 0, 0), name="rim")
    return scene.build(), stations


def at(name, reduced):
    return workshop()[1][name, reduced]


def run(state, seconds):
    for _ in range(round(seconds / DT)):
        state = js.step(state)
    js.check(state)
    return state


@functools.cache
def history():
    """Ten seconds. Arrays have a row for each step."""
    states = [workshop()[0]]
    for _ in range(2400):
        states.append(js.step(states[-1]))
    tables = {name: np.stack([getattr(s.bodies, name) for s in states]) for name in ("position", "velocity", "awake")}
    return SimpleNamespace(bodies=SimpleNamespace(**tables), after=lambda seconds: states[round(seconds / DT)])


def settled():
    return history().after(10)


def joint(state, station, number=0):
    return jax.device_get(js.get_joint(state, station.joints[number]))


def period(values):
    """From the moments at which they fall through zero."""
    steps = np.flatnonzero((values[:-1] > 0) & (values[1:] <= 0))
    return np.diff(steps + values[steps] / (values[steps] - values[steps + 1])).mean() * DT
