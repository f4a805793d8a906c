"""Scores jaxsleep, Rapier and MuJoCo on real cube tosses. Each is fitted on one half, and scored on the other.

    python examples/benchmarks/tosses.py tosses.npz

jaxsleep is fitted as in examples/fit_friction.py. The peers have no gradients, so they get a search of the same loss.
All three get the same time step and table height.
"""

import argparse
import itertools
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import mujoco
import numpy as np
import rapier3d as rp
from scipy.spatial.transform import Rotation

sys.path.insert(0, str(Path(__file__).parents[1]))
from fit_friction import (  # noqa: E402
    FRAME_RATE,
    HALF_EXTENT,
    INERTIA,
    MASS,
    STEPS_PER_FRAME,
    Tosses,
    describe,
    errors,
    fit,
    read_tosses,
    score,
    summary,
)

DT = 1 / (FRAME_RATE * STEPS_PER_FRAME)
Throw = Callable[[Tosses], np.ndarray]  # from one toss to a row of position and orientation for each of its frames


def rapier(table: float, friction: float, restitution: float) -> Throw:
    def throw(toss: Tosses) -> np.ndarray:
        world = rp.PhysicsWorld(gravity=(0.0, 0.0, -9.81))
        world.integration_parameters.dt = DT
        floor = rp.Collider.cuboid(5.0, 5.0, 1.0).translation((0.0, 0.0, table - 1.0))
        world.add_collider(floor.friction(friction).restitution(restitution))
        pose = rp.Isometry3(tuple(toss.position[0]), rp.Rotation3.from_quaternion(*toss.orientation[0]))
        body = rp.RigidBody.dynamic().position(pose).linvel(tuple(toss.velocity[0]))
        body = body.angvel(tuple(toss.angular_velocity[0])).can_sleep(False)
        cube = rp.Collider.cuboid(*[HALF_EXTENT] * 3).friction(friction).restitution(restitution)
        cube = cube.mass_properties(rp.MassProperties((0.0, 0.0, 0.0), MASS, (INERTIA,) * 3))
        body, poses = world.rigid_bodies[world.add_body(body, [cube])], []
        for _ in range(toss.length):
            turn = body.rotation
            poses.append((*body.translation.to_tuple(), turn.w, turn.i, turn.j, turn.k))
            for _ in range(STEPS_PER_FRAME):
                world.step()
        return np.array(poses)

    return throw


def mujoco_engine(table: float, friction: float, damping_ratio: float, time_constant: float) -> Throw:
    """MuJoCo has no restitution. It bounces by its contact's spring, so both numbers of that are fitted."""
    model = mujoco.MjModel.from_xml_string(
        f'<mujoco><option timestep="{DT}" cone="elliptic"/>'
        f'<default><geom friction="{friction}" solref="{time_constant} {damping_ratio}"/></default>'
        f'<worldbody><geom type="plane" size="0 0 1" pos="0 0 {table}"/><body><freejoint/>'
        f'<inertial pos="0 0 0" mass="{MASS}" diaginertia="{INERTIA} {INERTIA} {INERTIA}"/>'
        f'<geom type="box" size="{HALF_EXTENT} {HALF_EXTENT} {HALF_EXTENT}"/></body></worldbody></mujoco>'
    )
    data = mujoco.MjData(model)

    def throw(toss: Tosses) -> np.ndarray:
        mujoco.mj_resetData(model, data)
        spin = Rotation.from_quat(toss.orientation[0], scalar_first=True).inv().apply(toss.angular_velocity[0])
        data.qpos, data.qvel, poses = [*toss.position[0], *toss.orientation[0]], [*toss.velocity[0], *spin], []
        for _ in range(toss.length):
            poses.append(data.qpos.copy())
            mujoco.mj_step(model, data, nstep=STEPS_PER_FRAME)
        return np.array(poses)

    return throw


_errors = jax.jit(jax.vmap(errors))


def peer_score(throw: Throw, tosses: Tosses) -> np.ndarray:
    paths = (throw(Tosses(*toss)) for toss in zip(*tosses, strict=True))
    poses = np.stack([np.pad(path, ((0, tosses.position.shape[1] - len(path)), (0, 0)), "edge") for path in paths])
    return np.asarray(_errors(tosses, poses[..., :3], poses[..., 3:]))


FRICTIONS = np.arange(0.12, 0.27, 0.01).tolist()
PEERS = {
    "Rapier": (rapier, {"friction": FRICTIONS, "restitution": [0, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3]}),
    "MuJoCo": (
        mujoco_engine,
        {"friction": FRICTIONS, "damping_ratio": [0.3, 0.45, 0.6, 0.8, 1], "time_constant": [0.007, 0.012, 0.02]},
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file")
    tosses = read_tosses(parser.parse_args().file)
    fitted, held_out = tosses.pick(slice(0, None, 2)), tosses.pick(slice(1, None, 2))
    table, surface = fitted.table_height(), fit(fitted)
    ours = np.asarray(score(surface, table, held_out))
    print(f"jaxsleep  {summary(ours)}  ({describe(surface)})", flush=True)
    for name, (engine, grid) in PEERS.items():
        choices = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
        best = min(choices, key=lambda choice: peer_score(engine(table, **choice), fitted).sum())
        theirs = peer_score(engine(table, **best), held_out)
        print(f"{name:9} {summary(theirs)}  ({describe(best)})")
        print(f"  minus jaxsleep, toss by toss: {summary(theirs - ours)}", flush=True)


if __name__ == "__main__":
    main()
