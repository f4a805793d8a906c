"""Measures one gradient, in a process of its own so that its first call is its own.

python gradients.py sliding    # prints one JSON line
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxsleep as js
import workloads
from measure import ROUNDS, Figures, Runner, interleaved, stepper
from scenes import build

# The sliding box. It stops within these steps, after v² / (2 μ g) metres.
SPEEDS, FRICTION, HALF_EXTENT, STEPS, DT = np.linspace(0.5, 1.5, 256, dtype="float32"), 0.5, 0.1, 100, 1 / 240


def compiled(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return jax.jit(function).lower(*arguments).compile(), time.perf_counter() - start


def against_closed_form(derivative: Callable[[jax.Array], jax.Array]) -> Figures:
    run, first = compiled(jax.vmap(derivative), SPEEDS)
    ratios, seconds = np.asarray(run(SPEEDS)) / (SPEEDS / (FRICTION * workloads.GRAVITY)), []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        jax.block_until_ready(run(SPEEDS))
        seconds.append(time.perf_counter() - start)
    return {"first call, s": first, "ms": 1e3 * statistics.median(seconds), "worst error": float(abs(ratios - 1).max())}


def sliding() -> Figures:
    scene = js.Scene(DT)
    scene.add_ground(friction=FRICTION)
    box = scene.add_body(js.Box([HALF_EXTENT] * 3), (0, 0, HALF_EXTENT), friction=FRICTION)
    start = scene.build()

    def reach(speed: jax.Array) -> jax.Array:
        pushed = start.bodies.replace(velocity=start.bodies.velocity.at[box.index, 0].set(speed))
        return js.advance(start.replace(bodies=pushed), STEPS).bodies.position[box.index, 0]

    return against_closed_form(jax.grad(reach))


def sliding_mjx() -> Figures:
    """In forward mode and with four iterations: reverse mode raises with more than one, and one is far off."""
    import mujoco
    from mujoco import mjx

    source = mujoco.MjModel.from_xml_string(
        f'<mujoco><option timestep="{DT}" iterations="4" ls_iterations="8"/>'
        f'<default><geom friction="{FRICTION}"/></default><worldbody><geom type="plane" size="0 0 1"/>'
        f'<body pos="0 0 {HALF_EXTENT}"><freejoint/><geom type="box" size="{f"{HALF_EXTENT} " * 3}"/></body>'
        "</worldbody></mujoco>"
    )
    model, start = mjx.put_model(source, impl="jax"), mjx.make_data(source, impl="jax")

    def reach(speed: jax.Array) -> jax.Array:
        pushed = start.replace(qvel=start.qvel.at[0].set(speed))
        return jax.lax.scan(lambda data, _: (mjx.step(model, data), None), pushed, length=STEPS)[0].qpos[0]

    return against_closed_form(jax.jacfwd(reach))


def towers_gradient(batch: js.State, steps: int) -> tuple[Any, float]:
    """Of the final heights of the boxes that are awake at the start, in all velocities."""

    def height(velocity: jax.Array, batch: js.State) -> jax.Array:
        end = js.advance(batch.replace(bodies=batch.bodies.replace(velocity=velocity)), steps)
        return (end.bodies.position[..., 2] * batch.bodies.awake).sum()

    return compiled(jax.grad(height), batch.bodies.velocity, batch)


def towers() -> Figures:
    steps = 240
    awake, tenth = (js.advance(build(workloads.towers(64, every)), 480) for every in (1, 10))
    gradient, _ = towers_gradient(awake, steps)

    def derivative(batch: js.State) -> js.State:
        jax.block_until_ready(gradient(batch.bodies.velocity, batch))
        return batch

    cases = {"forward": (stepper(steps), awake), "gradient": (derivative, awake), "10%": (derivative, tenth)}
    return interleaved(cases, steps)


def arm() -> Figures:
    """Of the place of its box, in the controls of the 300 steps in which the arm grips and lifts it."""
    import robots

    def case(task: robots.Task) -> tuple[Runner, js.State]:
        run, start, model = robots.prepared(task)
        start, controls = run(start, task.controls[:30]), task.controls[30:60]

        def miss(controls: jax.Array, batch: js.State) -> jax.Array:
            qpos = js.get_coordinates(run(batch, controls), model)[0]
            return (task.misses(qpos) ** 2).sum()

        def derivative(batch: js.State) -> js.State:
            assert np.isfinite(gradient(controls, batch)).all()
            return batch

        gradient = jax.jit(jax.grad(miss))
        return derivative, start

    with tempfile.TemporaryDirectory() as folder:
        tasks = {f"{boxes} boxes": robots.warehouse(Path(folder), boxes, worlds=32) for boxes in (300, 30)}
        return interleaved({name: case(task) for name, task in tasks.items()}, 30 * robots.HOLD)


def memory() -> Figures:
    """What XLA reserves for the gradient of one world of towers, in MB."""
    world, figures = build(workloads.towers(1, 1)), {}
    for steps in (100, 10_000):
        gradient, _ = towers_gradient(world, steps)
        assert np.isfinite(gradient(world.bodies.velocity, world)).all()
        sizes = gradient.memory_analysis()
        figures[str(steps)] = (sizes.argument_size_in_bytes + sizes.temp_size_in_bytes) / 1e6
    return figures


if __name__ == "__main__":
    measurements = {function.__name__: function for function in (sliding, sliding_mjx, towers, arm, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=measurements)
    jax.config.update("jax_enable_compilation_cache", False)
    print(json.dumps(measurements[parser.parse_args().measurement]()))
