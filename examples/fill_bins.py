"""Each world draws its own objects, drops them in a bin, and runs until they sleep."""

import argparse

import jax
import numpy as np

import jaxsleep as js

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--worlds", type=int, default=32)
parser.add_argument("--html", metavar="FILE", help="save a picture of the first bin, which needs the viewer extra")
options = parser.parse_args()

HALF, HEIGHT, WALL = 0.16, 0.3, 0.01  # m, of the bin
BIN = [
    js.Collider(js.Box((HALF, HALF, WALL)), (0, 0, -WALL)),
    *(js.Collider(js.Box((WALL, HALF, HEIGHT / 2)), (s * (HALF + WALL), 0, HEIGHT / 2)) for s in (-1, 1)),
    *(js.Collider(js.Box((HALF, WALL, HEIGHT / 2)), (0, s * (HALF + WALL), HEIGHT / 2)) for s in (-1, 1)),
]
CATALOGUE = {
    "carton": js.Box((0.05, 0.035, 0.025)),
    "can": js.Cylinder(0.03, 0.05),
    "funnel": js.Cone(0.045, 0.04),
    "soap": js.Ellipsoid((0.055, 0.04, 0.02)),
    "stone": js.ConvexHull(np.random.default_rng(0).uniform(-0.04, 0.04, (20, 3))),
    "mallet": [js.Collider(js.Capsule(0.012, 0.05)), js.Collider(js.Box((0.035, 0.018, 0.018)), (0, 0, 0.045))],
}
SPOTS = np.array([(x, y, 0.09 + 0.16 * level) for level in range(3) for x in (-0.08, 0.08) for y in (-0.08, 0.08)])


def make_world(key: jax.Array) -> js.State:
    draw, turn = jax.random.split(key)
    scene = js.Scene()
    scene.add_body(BIN, kind="static", name="bin")
    shapes = np.array([scene.add_shape(shape) for shape in CATALOGUE.values()])
    drawn = jax.random.choice(draw, shapes, (len(SPOTS),))
    # There is no rolling friction, so damping stands in for it. Without that a can rolls to and fro for ever.
    scene.add_body(drawn, SPOTS, orientation=jax.random.normal(turn, (len(SPOTS), 4)), angular_damping=3)
    return scene.build().replace(user=drawn)


batch = jax.jit(jax.vmap(make_world))(jax.random.split(jax.random.key(0), options.worlds))
batch = js.advance(batch, 12 * 240, until=lambda world: ~world.bodies.awake.any())
js.check(batch)

x, y, z = np.moveaxis(np.asarray(batch.bodies.position[:, 1:]), -1, 0)
inside, seconds = (abs(x) < HALF) & (abs(y) < HALF) & (z > 0) & (z < HEIGHT), np.asarray(batch.time)
for world in range(min(3, options.worlds)):
    contents = zip(np.bincount(batch.user[world], minlength=len(CATALOGUE)), CATALOGUE, strict=True)
    print(
        f"World {world} stopped after {seconds[world]:.2f} s with", ", ".join(f"{n} x {name}" for n, name in contents)
    )
print(f"{(~batch.bodies.awake.any(1)).sum()} of {options.worlds} bins are asleep.")
print(f"They took from {seconds.min():.2f} to {seconds.max():.2f} s, and hold {inside.mean():.0%} of the objects.")
if options.html:
    js.show(batch).save(options.html)
