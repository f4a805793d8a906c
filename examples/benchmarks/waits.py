"""Counts the waits for the host and the work of one step on an accelerator, without needing one.

Each count is the median of 20 steps. It prints the places that wait, and then one JSON line.
"""

import json
import statistics
from collections.abc import Callable

import jax
import numpy as np

import jaxsleep as js
import workloads
from counting import counted
from scenes import build, quadruped, trot
from starts import HUMANOID

GO1, ROBOTS, STEPS = HUMANOID.parents[1] / "go1" / "go1.xml", 64, 20
Drive = Callable[[js.State], js.State]


def trotting_go1() -> tuple[js.State, Drive]:
    """Its diagonal legs lift and swing together, each world at a pace of its own."""
    scene, home = js.load_model(GO1), np.float32([0, 0.9, -1.8] * 4)
    model, state = scene.models[0], scene.build()
    state = js.set_coordinates(state, model, np.r_[0, 0, 0.27, 1, 0, 0, 0, home].astype("float32"))

    def drive(state: js.State, pace: jax.Array) -> js.State:
        phase = 2 * np.pi * pace * state.time + np.float32([0, np.pi, np.pi, 0])
        lift, swing = jax.numpy.sin(phase).clip(0), jax.numpy.cos(phase)
        return js.set_control(
            state, model, home + jax.numpy.stack([0 * lift, 0.2 * swing + 0.3 * lift, -0.6 * lift], 1).ravel()
        )

    return js.replicate(state, ROBOTS), jax.jit(
        lambda batch: jax.vmap(drive)(batch, np.linspace(2, 3, ROBOTS, dtype="float32"))
    )


def measure(name: str, state: js.State, drive: Drive, step: Callable) -> dict[str, float]:
    """Takes 1.5 s to settle or to get under way, and then counts."""
    for _ in range(round(1.5 / float(state.dt[0]))):
        state = js.step(drive(state))
    counts = []
    for _ in range(STEPS):
        state, found = step(drive(state))
        counts.append(found)
    js.check(state)
    print(name, dict(found.waits), "clashes:", dict(found.clashes), flush=True)
    totals = {kind: [getattr(x, kind).total() for x in counts] for kind in ("waits", "work")}
    figures = {f"{name} {kind}": float(statistics.median(values)) for kind, values in totals.items()}
    return figures | {f"{name} most waits": float(max(totals["waits"]))}


def main() -> None:
    figures, step = {}, counted(js.step)
    for every in (1, 10):
        figures |= measure(f"towers {1 / every:.0%}", build(workloads.towers(256, every)), lambda x: x, step)
    figures |= measure(
        "quadruped", js.replicate(quadruped().build(), ROBOTS), jax.jit(jax.vmap(trot)), counted(js.step)
    )
    if GO1.exists():
        figures |= measure("Go1", *trotting_go1(), counted(js.step))
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
