"""One scene with a station for each behaviour of soft bodies. One compilation and one run serve all tests."""

import functools
from types import SimpleNamespace

import jax
import numpy as np

import jaxsleep as js

G, DT = 9.81, 1 / 240
SHAPES = {
    "sphere": js.Sphere(0.1),
    "capsule": js.Capsule(0.08, 0.02),
    "cylinder": js.Cylinder(0.1, 0.1),
    "ellipsoid": js.Ellipsoid((0.15, 0.12, 0.1)),
    "cone": js.Cone(0.2, 0.1),
}


def vee(vertices):
    """1.2 m long, with its ends 1 m apart."""
    along = np.linspace(-1, 1, vertices)
    return np.c_[0.5 * along, 0 * along, 2 - np.sqrt(0.6**2 - 0.5**2) * (1 - abs(along))]


def curtain(at, vertices, **keywords):
    """A square metre that stands upright. Its top edge is `[vertices - 1 :: vertices]`."""
    flat = js.Cloth.sheet(0.5, vertices=vertices)
    return js.Cloth(flat.vertices[:, [0, 2, 1]] + at, flat.faces, **keywords)


@functools.cache
def laundry():
    scene, spots = js.Scene(capacity=js.Capacity(spare_particles=40)), iter(range(-33, 99, 3))
    scene.add_ground()
    soft, body = scene.add_soft_body, scene.add_body

    def spot(z=0.0):
        return np.array([0, next(spots), z])

    for count in (13, 61):
        soft(js.Rope(vee(count) + spot()), pinned=[0, -1], name=f"rope {count}")
    soft(js.Rope.line(at := spot(2), at + (1, 0, 0), 12), pinned=[0], name="swing")
    hoist = soft(js.Rope.line(at := spot(2), at - (0, 0, 1), 12, stiffness=5000), pinned=[0], mass=0.2, name="hoist")
    scene.add_attachment(hoist, -1, body(js.Box((0.05,) * 3), at - (0, 0, 1.05), mass=10, name="bob"))
    beam = js.Rope.line(at := spot(2), at + (1.025, 0, 0), 42, bending=50, stiffness=1e4)
    soft(beam, pinned=[0, 1], linear_damping=10, name="beam")
    for count in (4, 9):
        top = range(count - 1, count**2, count)
        soft(curtain(spot(2), count, stiffness=200), pinned=top, name=f"curtain {count}")

    body(js.Box((0.2,) * 3), at := spot(0.2), name="table")
    # A face that lies across the table's edge is a seesaw. With 12 vertices it can come to rest tilted, 3 cm up.
    soft(js.Cloth.sheet(0.4, at + (0, 0, 0.3), 16), name="tablecloth")
    soft(js.Cloth.sheet(0.5, at := spot(1), 12), pinned=[0, 11, 132, 143], name="net")
    body(js.Box((0.05,) * 3), at + (0.02, 0.01, 0.3), name="cube")
    soft(js.Cloth.sheet(0.5, at := spot(1), 4), pinned=[0, 3, 12, 15], name="sieve")
    # Rolling friction holds the bead on slopes of up to 1 in 20. With damping alone it creeps down any slope.
    body(js.Sphere(0.01), at + (0.1, -0.13, 0.5), mass=0.03, angular_damping=5, rolling_friction=5e-4, name="bead")
    for name, shape in SHAPES.items():
        body(shape, at := spot(0.1), kind="static", name=name)
        soft(js.Cloth.sheet(0.35, at + (0.01, 0.005, 0.15), 6), name=f"on {name}")
    soft(js.Cloth.sheet(0.3, spot(0.003), 3), velocity=(2, 0, 0), linear_damping=0, name="rug")

    soft(js.SoftSolid.block(0.1, at := spot(0.102), 3, stiffness=2e4), name="sponge")
    body(js.Box((0.12, 0.12, 0.02)), at + (0, 0, 0.122), mass=10, name="plate")
    soft(js.Cloth.sheet(0.4, at := spot(1), 5), pinned=[0, 4, 20, 24], name="hammock")
    soft(js.SoftSolid.block(0.05, at + (0.01, 0.02, 0.1), 2), mass=0.3, name="jelly")
    soft(js.Rope.line((at := spot(1)) - (0.5, 0, 0), at + (0.5, 0, 0), 6), pinned=[0, -1], name="line")
    soft(js.Rope.line(at + (0, -0.5, 0.05), at + (0, 0.5, 0.05), 8), mass=0.2, name="sock")
    flat = js.Cloth.sheet((0.2, 0.5), vertices=(3, 11))
    x, y, _ = flat.vertices.T
    folded = np.c_[x + 0.02 * (y > 0), abs(y), 0.055 + 0.05 * np.sign(y)]
    soft(js.Cloth(folded + spot(), flat.faces), self_collision=True, name="towel")

    soft(curtain(spot(3), 6), pinned=[*range(0, 36, 6), *range(5, 36, 6)], tear_strain=0.2, name="paper")
    soft(js.Rope.line(at := spot(3), at - (0, 0, 1), 6), pinned=[0, -1], tear_strain=0.1, name="thread")
    return scene.build()


def run(state, seconds):
    return js.advance(state, round(seconds / DT))


@functools.cache
def after(seconds):
    js.check(state := laundry() if seconds == 0 else run(after(seconds - 0.5), 0.5))
    return state


def settled():
    """Returns the state at 15 s, nearly twice as long as the last islands, the swing and the net, take to sleep."""
    return after(15)


def slot(name):
    return dict(laundry().static.names)[name]


def points(state, name):
    """Those of its vertices, without compiling anything for each soft body."""
    static, own = state.static.soft, jax.device_get(state.particles)
    rows = static.particles([body.slot for body in static.bodies].index(slot(name)))
    return SimpleNamespace(**{name: x[rows] for name, x in vars(own).items()})


def place(state, name):
    return np.asarray(state.bodies.position)[slot(name)]


def awake(state):
    return {name for name, slot in state.static.names if np.asarray(state.bodies.awake)[slot]}
