"""200 mixed convex shapes fall on a terrain, and then 10,000 rays look at them; in jaxsleep and in Rapier.

python terrain.py    # prints one JSON line
"""

import functools
import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxsleep as js

DT, STEPS, ROUNDS, RAYS = 1 / 60, 180, 5, 10_000
# Cells along a side, and its length in metres. Ten times the triangles can cover more ground, or the same more finely.
TERRAINS = {"": (224, 60.0), ", wider": (708, 60.0 * 708 / 224), ", finer": (708, 60.0)}

_random = np.random.default_rng(0)
POSITIONS = 0.9 * np.indices((10, 10, 2)).reshape(3, -1).T + (-4, -4, 1.3) + _random.uniform(-0.05, 0.05, (200, 3))
ORIENTATIONS = _random.normal(size=(200, 4))
ORIENTATIONS /= np.linalg.norm(ORIENTATIONS, axis=1, keepdims=True)
ROCK = _random.normal(size=(16, 3))
ROCK *= (0.3, 0.25, 0.2) / np.linalg.norm(ROCK, axis=1, keepdims=True)
# Rapier has no ellipsoid. Each shape is about half a metre long.
SHAPES = [
    (js.Box((0.25, 0.2, 0.15)), "cuboid", (0.25, 0.2, 0.15)),
    (js.Sphere(0.2), "ball", (0.2,)),
    (js.Capsule(0.15, 0.15), "capsule_z", (0.15, 0.15)),
    (js.Cylinder(0.2, 0.2), "cylinder", (0.2, 0.2)),
    (js.Cone(0.25, 0.2), "cone", (0.2, 0.25)),
    (js.ConvexHull(ROCK), "convex_hull", (ROCK.astype("float32"),)),
]
KINDS = _random.integers(len(SHAPES), size=200)
ORIGINS = _random.uniform((-8, -8, 2), (8, 8, 4), (RAYS, 3)).astype("float32")
DIRECTIONS = (_random.uniform((-5, -5, 0), (5, 5, 0), (RAYS, 3)) - ORIGINS).astype("float32")
DIRECTIONS /= np.linalg.norm(DIRECTIONS, axis=1, keepdims=True)

Timed = Callable[[], float]


def hills(cells: int, side: float) -> tuple[np.ndarray, np.ndarray]:
    x, y = np.meshgrid(*[np.linspace(-side / 2, side / 2, cells + 1)] * 2, indexing="ij")
    z = 0.4 * np.sin(0.6 * x) * np.cos(0.5 * y) + 0.05 * np.sin(2.3 * x + 1.7 * y)
    at = np.arange(x.size).reshape(x.shape)
    a, b, c, d = at[:-1, :-1], at[1:, :-1], at[1:, 1:], at[:-1, 1:]
    return np.stack([x, y, z], -1).reshape(-1, 3), np.stack([a, b, c, a, c, d], -1).reshape(-1, 3)


def milliseconds(function: Callable[[], Any], count: int = 1) -> float:
    start = time.perf_counter()
    jax.block_until_ready(function())
    return 1e3 * (time.perf_counter() - start) / count


def falling(vertices: np.ndarray, faces: np.ndarray) -> js.State:
    scene = js.Scene(DT)
    scene.add_body(js.Mesh(vertices, faces), kind="static")
    shapes = np.array([scene.add_shape(shape) for shape, *_ in SHAPES])
    scene.add_body(shapes[KINDS], POSITIONS, orientation=ORIENTATIONS)
    return scene.build()


def in_jaxsleep(start: js.State) -> dict[str, Timed]:
    end = js.advance(start, STEPS)
    js.check(end)
    heights = js.cast_ray(end, end.bodies.position[1:], (0, 0, -1), exclude=np.arange(1, 201))
    assert heights.hit.all(), "a body fell through the terrain"
    look = jax.jit(js.cast_ray)
    assert look(end, ORIGINS, DIRECTIONS).hit.mean() > 0.99
    return {
        "step": lambda: milliseconds(lambda: js.advance(start, STEPS), STEPS),
        "rays": lambda: milliseconds(lambda: look(end, ORIGINS, DIRECTIONS)),
    }


def in_rapier(vertices: np.ndarray, faces: np.ndarray) -> dict[str, Timed]:
    import rapier3d as rp

    def build() -> Any:
        world = rp.PhysicsWorld(gravity=(0.0, 0.0, -9.81))
        world.integration_parameters.dt = DT
        flags = rp.TriMeshFlags.FIX_INTERNAL_EDGES
        world.add_collider(rp.Collider.trimesh(vertices.astype("float32"), faces.astype("uint32"), flags))
        for kind, position, orientation in zip(KINDS, POSITIONS, ORIENTATIONS, strict=True):
            _, name, arguments = SHAPES[kind]
            pose = rp.Isometry3(tuple(position), rp.Rotation3.from_quaternion(*orientation))
            world.add_body(
                rp.RigidBody.dynamic().position(pose), [getattr(rp.Collider, name)(*arguments).density(1000)]
            )
        return world

    def fall(world: Any, threads: int | None) -> float:
        world.set_num_threads(threads)
        return milliseconds(lambda: [world.step() for _ in range(STEPS)], STEPS)

    def cast(origins: np.ndarray, directions: np.ndarray) -> Timed:
        rays = [rp.Ray(tuple(o), tuple(d)) for o, d in zip(origins.tolist(), directions.tolist(), strict=True)]
        first = functools.partial(end.query_pipeline.cast_ray_and_get_normal, max_toi=1e9, solid=True)

        def timed() -> float:
            start = time.perf_counter()
            list(map(first, rays))
            return 1e3 * (time.perf_counter() - start)

        return timed

    fall(end := build(), None)
    end.update_query_pipeline()
    return {
        "step": lambda: min(fall(build(), threads) for threads in (None, 1)),
        "rays": cast(ORIGINS, DIRECTIONS),
        "calls": cast(ORIGINS + (0, 0, 1000), -DIRECTIONS),  # rays that meet nothing cost only the call from Python
    }


def main() -> None:
    cases = {}
    for label, size in TERRAINS.items():
        mesh = hills(*size)
        cases |= {f"{name}{label}": timed for name, timed in in_jaxsleep(falling(*mesh)).items()}
        cases |= {f"Rapier {name}{label}": timed for name, timed in in_rapier(*mesh).items()}
    rounds = [{name: timed() for name, timed in cases.items()} for _ in range(ROUNDS)]
    print(json.dumps({name: statistics.median(times[name] for times in rounds) for name in cases}))


if __name__ == "__main__":
    main()
