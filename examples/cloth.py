"""A cloth drapes over a box and sleeps. A ball wakes it, and then two of its edges are pulled apart until it tears."""

import argparse

import jax
import numpy as np

import jaxsleep as js

SIDE = 20  # vertices


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--html", metavar="FILE", help="save a replay, which needs the viewer extra")
    options = parser.parse_args()

    scene = js.Scene()
    scene.add_ground()
    scene.add_body(js.Box((0.2, 0.2, 0.2)), (0, 0, 0.2), kind="static")
    cloth = scene.add_soft_body(js.Cloth.sheet(0.5, (0, 0, 0.5), SIDE), mass=0.5, tear_strain=0.3)
    ball = scene.add_body(js.Sphere(0.06), (0, 0, 0.9), mass=0.5, angular_damping=3, awake=False)
    first = state = scene.build()
    recorded = []

    def run(what: str, state: js.State, seconds: int) -> js.State:
        for _ in range(seconds):
            state, frames = js.rollout(state, 240, every=8)
            recorded.append(frames)
        js.check(state)
        own = jax.device_get(state.particles)
        pieces, mass = len(set(own.body[own.alive])), own.mass.sum()
        print(f"{what}: {own.awake.sum()} of {own.alive.sum()} particles awake, {mass:.3f} kg, pieces: {pieces}")
        return state

    state = run("Draped", state, 8)
    state = run("Struck", js.wake_up(state, ball), 1)

    edges = np.r_[:SIDE, SIDE * (SIDE - 1) : SIDE**2]
    outwards = np.repeat([(-0.4, 0, 0.2), (0.4, 0, 0.2)], SIDE, 0)
    state = run("Pulled", js.set_soft_body(state, cloth, vertices=edges, pinned=True, velocity=outwards), 2)
    state = run("Dropped", js.set_soft_body(state, cloth, vertices=edges, pinned=False), 6)
    if options.html:
        js.show(first, jax.tree.map(lambda *parts: np.concatenate(parts), *recorded)).save(options.html)


if __name__ == "__main__":
    main()
