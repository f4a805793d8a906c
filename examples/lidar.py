"""In each of many worlds, boulders fall on one shared terrain, and a lidar on a mast scans them."""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxsleep as js

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--worlds", type=int, default=64)
worlds = parser.parse_args().worlds

BOULDERS, MAST, RANGE = 8, 1.5, 20.0


def hills(x: jax.Array | np.ndarray, y: jax.Array | np.ndarray) -> jax.Array:
    return 0.5 * jnp.sin(0.4 * x) * jnp.cos(0.3 * y)


line = np.linspace(-32, 32, 129)
terrain = js.HeightField(hills(line[:, None], line[None]), cell_size=0.5)
boulder = js.ConvexHull(np.random.default_rng(0).uniform(-1, 1, (24, 3)) * (0.6, 0.5, 0.35))
around, down = np.meshgrid(np.radians(np.arange(0, 360, 3)), np.radians(np.linspace(2, 30, 8)))
BEAMS = np.stack([np.cos(down) * np.cos(around), np.cos(down) * np.sin(around), -np.sin(down)], -1)


def make_world(key: jax.Array) -> js.State:
    place, reach, turn = jax.random.split(key, 3)
    site, angles = jax.random.uniform(place, (2,), minval=-8, maxval=8), np.arange(BOULDERS) * 2 * np.pi / BOULDERS
    radii = jax.random.uniform(reach, (BOULDERS,), minval=3, maxval=8)
    x, y = site[0] + radii * np.cos(angles), site[1] + radii * np.sin(angles)
    scene = js.Scene(dt=1 / 60)
    scene.add_body(terrain, name="terrain")  # a batch stores it once
    scene.add_body(boulder, jnp.stack([x, y, hills(x, y) + 1], 1), orientation=jax.random.normal(turn, (BOULDERS, 4)))
    return scene.build().replace(user=site)


def scan(world: js.State) -> tuple[jax.Array, jax.Array, jax.Array]:
    foot = js.cast_ray(world, jnp.append(world.user, 10), (0, 0, -1), exclude=np.arange(1, 1 + BOULDERS)).point
    echo = js.cast_ray(world, foot.at[2].add(MAST), BEAMS, RANGE)
    return echo.hit, echo.body.index, echo.point


batch = js.advance(jax.jit(jax.vmap(make_world))(jax.random.split(jax.random.key(0), worlds)), 300)
js.check(batch)
scan_all = jax.jit(jax.vmap(scan)).lower(batch).compile()
start = time.perf_counter()
hit, body, point = jax.device_get(scan_all(batch))
print(f"{hit.size:,} rays in {worlds} worlds took {1e3 * (time.perf_counter() - start):.0f} ms.")

seen = np.mean([len(np.unique(slots[slots > 0])) for slots in body])
x, y, z = point[body == 0].T
print(f"{batch.bodies.awake[:, 1:].mean():.0%} of the boulders are awake, and {hit.mean():.0%} of the rays return.")
print(f"A lidar sees {seen:.1f} of its {BOULDERS} boulders.")
print(f"Its map of the ground is within {1e3 * abs(z - hills(x, y)).max():.1f} mm of the hills.")
