"""Measures jaxsleep on one scene, in a process of its own so that its memory is its own.

python measure.py towers    # prints one JSON line
"""

import argparse
import dataclasses
import functools
import json
import os
import statistics
import time
from collections.abc import Callable

import jax
import numpy as np

import jaxsleep as js
import peers
import workloads
from scenes import build

ROUNDS = 5
ROUND_SECONDS = 0.4

Figures = dict[str, float]
Runner = Callable[[js.State], js.State]


@functools.cache
def stepper(steps: int, before_step: Callable | None = None) -> Runner:
    """Donates the state, so that copying it into the call is not counted as stepping."""
    return jax.jit(lambda state: js.advance(state, steps, before_step=before_step), donate_argnums=0)


def repeat(runner: Runner, state: js.State, calls: int) -> tuple[js.State, float]:
    start = time.perf_counter()
    for _ in range(calls):
        state = runner(state)
    return jax.block_until_ready(state), (time.perf_counter() - start) / calls


def copied(state: js.State) -> js.State:
    return jax.block_until_ready(jax.tree.map(lambda x: x.copy(), state))


def interleaved(cases: dict[str, tuple[Runner, js.State]], steps: int) -> Figures:
    """The median ms per step of each case. They take turns, so that a slow spell of the machine hits all alike."""
    states, calls, times = {}, {}, {name: [] for name in cases}
    for name, (runner, state) in cases.items():
        states[name], seconds = repeat(runner, repeat(runner, copied(state), 1)[0], 1)
        calls[name] = max(1, min(10, round(ROUND_SECONDS / seconds)))
    for _ in range(ROUNDS):
        for name, (runner, _) in cases.items():
            states[name], seconds = repeat(runner, states[name], calls[name])
            times[name].append(1e3 * seconds / steps)
    for state in states.values():
        js.check(state)
    return {name: statistics.median(values) for name, values in times.items()}


def with_memory(runner: Runner, state: js.State) -> tuple[Runner, Figures]:
    compiled = runner.lower(state).compile()
    memory = compiled.memory_analysis()
    total = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    return compiled, {
        "state, MB": memory.argument_size_in_bytes / 1e6,
        "memory, MB": total / 1e6,
    }


def towers() -> Figures:
    """What sleep and edits add to a step."""
    steps, starts = 24, {"100%": build(workloads.towers(1024, 1)), "10%": build(workloads.towers(1024, 10))}
    runner, figures = with_memory(stepper(steps), starts["100%"])
    settled = {name: repeat(runner, copied(state), 15)[0] for name, state in starts.items()}
    cases = {name: (runner, state) for name, state in settled.items()}
    cases["sleep off"] = runner, settled["100%"].replace(sleep=js.Sleep(enabled=False))
    return figures | interleaved(cases | edit_cases(settled["10%"], steps), steps)


def towers_in_mjx() -> Figures:
    """In 64 worlds, since 1,024 take minutes. Its cost is proportional to the worlds, and its first call is not."""
    batch = workloads.towers(64, 1)
    engine = peers.mujoco_jax(batch)
    sim, steps = engine.start(), batch[0].timed_steps
    sim.advance(steps)
    start = time.perf_counter()
    sim.advance(steps)
    return {"first call, s": engine.compile_s, "100%": 1e3 * (time.perf_counter() - start) / steps}


def edit_cases(batch: js.State, steps: int) -> dict[str, tuple[Runner, js.State]]:
    worlds = np.arange(len(batch.steps))
    # The first tower of every fifth world never sleeps, and its top box is in slot 5.
    batch = batch.replace(user={"world": worlds, "pushed": np.where(worlds % 10 == 0, 5, -1)})
    resting = jax.tree.map(lambda x: x[1], batch)

    def push(state: js.State, _: jax.Array) -> js.State:
        return js.apply_force(state, state.user["pushed"], (0.1, 0, 0))

    def reset(state: js.State, t: jax.Array) -> js.State:
        """Four worlds per step, among those that sleep, so that the awake share stays the same."""
        due = state.user["world"] % 260 == 5 * t + 1
        return js.where(due, resting.replace(user=state.user), state)

    return {"10%, forces": (stepper(steps, push), batch), "10%, resets": (stepper(steps, reset), batch)}


def falling(boxes: int) -> js.State:
    """The warehouse's boxes, each with a velocity of its own, high above the ground."""
    (warehouse,) = workloads.warehouse(boxes, 1)
    state = build([dataclasses.replace(warehouse, position=warehouse.position * (1, 1, 3) + (0, 0, 100))])
    velocity = np.random.default_rng(0).normal(size=(boxes + 1, 3)) * (np.arange(boxes + 1) > 0)[:, None]
    return state.replace(bodies=state.bodies.replace(velocity=0.2 * velocity))


def seconds_to_build(bodies: int) -> float:
    """One call for each body, its registered hull, and its joint."""
    clouds, scene, start = np.random.default_rng(0).normal(size=(bodies, 12, 3)) / 10, js.Scene(), time.perf_counter()
    for i, cloud in enumerate(clouds):
        scene.add_body(scene.add_shape(js.ConvexHull(cloud)), (i, 0, 0), name=str(i))
        scene.add_joint(js.BallJoint(), str(i - 1) if i % 10 else None, str(i), anchor=(i - 0.5, 0, 0))
    scene.build()
    return time.perf_counter() - start


def scaling() -> Figures:
    figures, cases, steps = {}, {}, 60
    for boxes in (1_000, 10_000):
        resting = build(workloads.warehouse(boxes, 1))
        runner, first = with_memory(stepper(steps), resting)
        figures |= {f"{boxes} {name}": value for name, value in first.items()}
        cases[f"{boxes} resting"] = runner, repeat(runner, copied(resting), 3)[0]
        # Every round of falling covers the same quarter of a second, from 2.5 m/s on.
        start = repeat(runner, copied(falling(boxes)), 1)[0]
        cases[f"{boxes} falling"] = functools.partial(lambda run, start, _: run(copied(start)), runner, start), start
    seconds_to_build(10)
    return figures | interleaved(cases, steps) | {f"{n} building, s": seconds_to_build(n) for n in (400, 4000)}


def on_cores(cores: int, devices: int) -> Figures:
    """Towers, all awake, on so many cores and devices. It must run before JAX has started."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    steps, batch = 24, build(workloads.towers(1024, 1))
    runner = (
        stepper(steps) if devices == 1 else jax.jit(js.distribute(lambda x: js.advance(x, steps)), donate_argnums=0)
    )
    return interleaved({"100%": (runner, repeat(runner, batch, 10)[0])}, steps)


MEASUREMENTS = {
    "towers": towers,
    "mjx": towers_in_mjx,
    "scaling": scaling,
    "one_core": lambda: on_cores(1, 1),
    "two_cores": lambda: on_cores(2, 1),
    "two_devices": lambda: on_cores(2, 2),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=MEASUREMENTS)
    jax.config.update("jax_enable_compilation_cache", False)
    print(json.dumps(MEASUREMENTS[parser.parse_args().measurement]()))
