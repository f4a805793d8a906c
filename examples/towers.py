"""Four towers and a ball in 1,024 worlds. They settle, some balls are kicked, and only what moves is paid for."""

import argparse
import time

import jax
import numpy as np

import jaxsleep as js

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--worlds", type=int, default=1024)
worlds = parser.parse_args().worlds

scene = js.Scene(dt=1 / 240)
scene.add_ground(friction=0.7)
spots = np.array([(0.5 * k - 0.75, 0, 0.05 + 0.1005 * i) for k in range(4) for i in range(5)])
scene.add_body(js.Box((0.05, 0.05, 0.05)), spots, friction=0.7)
felt = {"friction": 0.3, "rolling_friction": 0.003, "torsional_friction": 0.003}
ball = scene.add_body(js.Sphere(0.08), (-0.25, -1.6, 0.08), density=3000, **felt, name="ball")
batch = js.replicate(scene.build(), worlds)

advance = jax.jit(jax.vmap(js.advance, (0, None)), static_argnums=1)


def phase(name: str, batch: js.State, steps: int) -> js.State:
    compiled = advance.lower(batch, steps).compile()
    start = time.perf_counter()
    batch = jax.block_until_ready(compiled(batch))
    milliseconds = 1e3 * (time.perf_counter() - start) / steps
    print(
        f"{name:28} {batch.bodies.awake[:, 1:].mean():7.1%} awake at the end {milliseconds:8.2f} ms per step",
        flush=True,
    )
    return batch


batch = phase("settling", batch, 110)
batch = phase("falling asleep", batch, 130)
batch = phase("asleep", batch, 240)

kicks = np.where(np.arange(worlds)[:, None] % 10 == 0, (0.0, 4.0, 0.0), 0.0)
batch = jax.vmap(lambda state, kick: js.set_body(state, ball, velocity=kick))(batch, kicks)
batch = phase("every tenth ball rolls", batch, 80)
batch = phase("and topples a tower", batch, 160)
batch = phase("all lie still again", batch, 720)
js.check(batch)
