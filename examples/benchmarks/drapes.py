"""Times a cloth of 32 × 32 vertices that drapes over a box, beside Rapier and MuJoCo. Prints milliseconds per step.

Each engine has its default cloth, without self-collision, and is timed on the first second after it is dropped.
"""

import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import mujoco
import numpy as np
import rapier3d as rp

import jaxsleep as js

SIDE, DT, STEPS, ROUNDS = 32, 1 / 240, 240, 5
HALF, HEIGHT, RADIUS, SPACING = 0.2, 0.5, 0.005, 1 / (SIDE - 1)
Run = Callable[[], tuple[float, Any]]  # the time of a step, and where the vertices end


def timed(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return 1e3 * (time.perf_counter() - start) / STEPS


def in_jaxsleep() -> dict[str, Run]:
    scene = js.Scene(dt=DT)
    scene.add_ground()
    scene.add_body(js.Box((HALF,) * 3), (0, 0, HALF), kind="static")
    scene.add_soft_body(js.Cloth.sheet(0.5, (0, 0, HEIGHT), SIDE, radius=RADIUS))
    asleep = js.advance(falling := scene.build(), 10 * STEPS)
    js.check(asleep)
    assert not asleep.bodies.awake.any()

    def run(state: js.State) -> tuple[float, Any]:
        ends: list[js.State] = []
        return timed(lambda: ends.append(jax.block_until_ready(js.advance(state, STEPS)))), ends[0].particles.position

    return {"awake": lambda: run(falling), "asleep": lambda: run(asleep)}


def in_rapier() -> tuple[float, Any]:
    world = rp.PhysicsWorld(gravity=(0, 0, -9.81))
    world.integration_parameters.dt = DT
    world.add_collider(rp.Collider.cuboid(5, 5, 1).translation((0, 0, -1)))
    world.add_collider(rp.Collider.cuboid(HALF, HALF, HALF).translation((0, 0, HALF)))
    cloth = rp.SoftBody.cloth((-0.5, -0.5, HEIGHT), (SPACING, 0, 0), (0, SPACING, 0), SIDE, SIDE)
    handle = world.add_soft_body(cloth.mass(1).particle_radius(RADIUS))
    return timed(lambda: [world.step() for _ in range(STEPS)]), world.soft_bodies[handle].particle_positions


def in_mujoco() -> tuple[float, Any]:
    model = mujoco.MjModel.from_xml_string(f"""<mujoco><size memory="100M"/>
<option timestep="{DT}" integrator="implicitfast" solver="CG" tolerance="1e-6"/>
<default><geom friction="0.5"/></default><worldbody>
<geom type="plane" size="0 0 1"/><geom type="box" size="{HALF} {HALF} {HALF}" pos="0 0 {HALF}"/>
<flexcomp name="cloth" type="grid" dim="2" count="{SIDE} {SIDE} 1" spacing="{SPACING} {SPACING} {SPACING}"
pos="0 0 {HEIGHT}" mass="1" radius="{RADIUS}"><edge equality="true"/><contact selfcollide="none" friction="0.5"/>
</flexcomp></worldbody></mujoco>""")
    data = mujoco.MjData(model)
    return timed(lambda: mujoco.mj_step(model, data, STEPS)), data.flexvert_xpos.copy()


def worst_strain(vertices: Any) -> float:
    grid = np.reshape(vertices, (SIDE, SIDE, 3))
    return max(float(np.linalg.norm(np.diff(grid, axis=i), axis=2).max()) for i in range(2)) / SPACING - 1


def main() -> None:
    cases = in_jaxsleep() | {"Rapier": in_rapier, "MuJoCo": in_mujoco}
    rounds = [{name: run() for name, run in cases.items()} for _ in range(ROUNDS)]
    strains = {f"{name}, worst strain": worst_strain(ends) for name, (_, ends) in rounds[0].items()}
    print(json.dumps({name: statistics.median(times[name][0] for times in rounds) for name in cases} | strains))


if __name__ == "__main__":
    main()
