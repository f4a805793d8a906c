"""In each of many worlds, an arm moves one of 300 sleeping boxes onto another stack. Needs the models extra."""

import argparse
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxsleep as js

ARM = Path(__file__).with_name("warehouse_arm.xml")
SHOULDER, UPPER_ARM, FOREARM, HAND = 0.34, 0.42, 0.4, 0.19  # m, as in that file
DT, HALF, LEVELS = 0.004, 0.03, 3
REACHABLE = 20  # of the stacks, nearest first
PHASE = 150  # steps from one waypoint to the next


def stock(boxes: int) -> np.ndarray:
    """The places of boxes, as (stack, level, 3), on a grid around the arm."""
    grid = 0.2 * (np.indices((16, 16)).reshape(2, -1).T - 7.5)
    spots = sorted((spot for spot in grid if np.hypot(*spot) > 0.4), key=lambda spot: round(np.hypot(*spot), 6))
    return np.array([[(*spot, HALF * (2 * level + 1)) for level in range(LEVELS)] for spot in spots[: boxes // LEVELS]])


def reach(point: jax.Array) -> jax.Array:
    """The joint angles that put the gripper there, pointing down and square to the grid."""
    yaw, out, up = jnp.arctan2(point[1], point[0]), jnp.hypot(point[0], point[1]), point[2] + HAND - SHOULDER
    elbow = jnp.arccos((out**2 + up**2 - UPPER_ARM**2 - FOREARM**2) / (2 * UPPER_ARM * FOREARM))
    shoulder = jnp.arctan2(out, up) - jnp.arctan2(FOREARM * jnp.sin(elbow), UPPER_ARM + FOREARM * jnp.cos(elbow))
    return jnp.array([yaw, shoulder, 0, elbow, 0, jnp.pi - shoulder - elbow, yaw])


def waypoints(box: jax.Array, goal: jax.Array) -> jax.Array:
    """Controls for: above the box, around it, closed, lifted, halfway, above the goal, down, open, and away."""
    over, wide, shut = np.array([0, 0, 0.16]), 0.045, 0.015
    steps = [(box + over, wide), (box, wide), (box, shut), (box + over, shut), (goal + over, shut), (goal + over, shut)]
    steps += [(goal, shut), (goal, wide), (goal + over, wide)]
    table = jnp.stack([jnp.append(reach(point), opening) for point, opening in steps])
    return table.at[4].set((table[3] + table[5]) / 2)


def control(table: jax.Array, step: jax.Array) -> jax.Array:
    """Glides from each waypoint to the next, and stays at the last."""
    phase = jnp.minimum(step // PHASE, len(table) - 2)
    share = jnp.minimum(1, (step - phase * PHASE) / (0.8 * PHASE))
    return table[phase] + (table[phase + 1] - table[phase]) * share**2 * (3 - 2 * share)


def orders(places: np.ndarray, worlds: int) -> tuple[np.ndarray, np.ndarray]:
    """For each world, the stack to take from, and where that box is to go."""
    random = np.random.default_rng(0)
    source, target = np.array([random.choice(min(REACHABLE, len(places)), 2, replace=False) for _ in range(worlds)]).T
    return source, places[target, -1] + (0, 0, 2 * HALF)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worlds", type=int, default=64)
    parser.add_argument("--html", metavar="FILE", help="save a replay of the first world, which needs the viewer extra")
    options = parser.parse_args()

    scene, places = js.load_model(ARM), stock(300)
    arm = scene.models[0]
    scene.add_ground()
    boxes = scene.add_body(js.Box((HALF,) * 3), places.reshape(-1, 3), mass=0.2, awake=False)
    source, goals = orders(places, options.worlds)

    def prepare(table: jax.Array) -> js.State:
        state = js.set_coordinates(scene.build(), arm, jnp.append(table[0], table[0, -1]))  # the second finger too
        return state.replace(user=table)

    def drive(world: js.State, step: jax.Array) -> js.State:
        return js.set_control(world, arm, control(world.user, step))

    start, batch = time.perf_counter(), jax.jit(jax.vmap(prepare))(jax.vmap(waypoints)(places[source, -1], goals))
    end, frames = js.rollout(batch, 10 * PHASE, before_step=drive, every=10)
    js.check(end)

    moved = np.asarray(end.bodies.position)[np.arange(options.worlds), boxes.index.reshape(-1, LEVELS)[source, -1]]
    misses, awake = np.linalg.norm(moved - goals, axis=1), np.asarray(frames.awake)[..., boxes.index]
    print(f"{(misses < 0.005).sum()} of {options.worlds} boxes are within 5 mm of their goal.")
    print(
        f"On average {awake.sum(-1).mean():.1f} of 300 boxes were awake, and {end.bodies.awake.sum()} bodies still are."
    )
    print(f"That took {time.perf_counter() - start:.0f} s, compiling included.")
    if options.html:
        js.show(batch, frames).save(options.html)


if __name__ == "__main__":
    main()
