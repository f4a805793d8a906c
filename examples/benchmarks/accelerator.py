"""Checks a GPU or TPU against closed forms, times it, and prints a table for docs/performance.md.

python examples/benchmarks/accelerator.py

It needs only jaxsleep. If mujoco-mjx is installed, MJX runs beside it, and the robot is MJX's humanoid instead of a
quadruped. Nearly all of its time goes into compiling, so each program serves both its checks and its timings.
"""

import argparse
import dataclasses
import functools
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxsleep as js
import peers
import workloads
from gradients import compiled
from scenes import build, build_world, quadruped, trot
from workloads import GRAVITY

STEPS, ROUNDS = 24, 3  # in each call, and timed calls
LATEST_START = 390  # s; a case that has not begun by then is left out, so that the whole takes under eight minutes
Batch = Callable[[js.State], js.State]


class Check(NamedTuple):
    what: str
    error: float
    limit: float


class Timing(NamedTuple):
    what: str
    milliseconds: float  # per step
    first_call: float = 0  # s


def per_step(work: Callable[[], Any], steps: int = STEPS) -> float:
    def once() -> float:
        start = time.perf_counter()
        jax.block_until_ready(work())
        return 1e3 * (time.perf_counter() - start) / steps

    once()
    return statistics.median(once() for _ in range(ROUNDS))


def after(run: Batch, state: js.State, seconds: float) -> js.State:
    for _ in range(round(seconds / float(state.dt[0]) / STEPS)):
        state = run(state)
    js.check(state)
    return state


def worst(errors: Any) -> float:
    return float(np.abs(errors).max())


def loose_boxes(worlds: int, height: float) -> tuple[js.State, np.ndarray]:
    """Lays the boxes of towers side by side, each with a speed of its own along x."""
    (towers,), rows = workloads.towers(1, 0), np.arange(20)
    state = build_world(dataclasses.replace(towers, position=np.c_[0 * rows, 0.3 * rows, 0 * rows + height]))
    speeds = np.linspace(0.5, 1.5, 20 * worlds, dtype="float32").reshape(worlds, 20)
    state = js.replicate(state, worlds)
    return state.replace(bodies=state.bodies.replace(velocity=state.bodies.velocity.at[:, 1:, 0].set(speeds))), speeds


def boxes(worlds: int) -> Iterator[Check | Timing]:
    (sliding, speeds), friction = loose_boxes(worlds, 0.05), workloads.towers(1, 0)[0].friction
    run, seconds = compiled(lambda batch: js.advance(batch, STEPS), sliding)
    reach = after(run, sliding, 0.3).bodies.position[:, 1:, 0]
    yield Check("a box slides v² / 2μg", worst(reach / (speeds**2 / (2 * friction * GRAVITY)) - 1), 0.02)
    falling = loose_boxes(worlds, 0.55)[0]
    drop = 0.55 - after(run, falling, 0.3).bodies.position[:, 1:, 2]
    yield Check("a box falls g t² / 2", worst(drop / (GRAVITY * 0.3**2 / 2) - 1), 0.01)
    landed = [after(run, falling, 0.5).bodies.position for _ in range(2)]
    yield Check("it lands on the ground, m", worst(landed[0][:, 1:, 2] - 0.05), 0.002)
    yield Check("a second run lands alike, m", worst(landed[0] - landed[1]), 1e-4)
    for every in (1, 3, 10, 50):
        batch = workloads.towers(worlds, every)
        settled, name = after(run, build(batch), batch[0].settle), f"towers, {1 / every:.0%} awake"
        sleepless = sum((~world.can_sleep).sum() for world in batch) * workloads.TOWER_BOXES
        yield Check(f"{name}: other bodies awake", worst(settled.bodies.awake.sum() - sleepless), 0)
        yield Check(f"{name}: drift, m", worst(settled.bodies.position[:, 1:] - batch[0].position[None]), 0.005)
        yield Timing(name, per_step(functools.partial(run, settled)), seconds * (every == 1))


def humanoid() -> Path | None:
    """Returns the file that comes with MJX, if that is installed."""
    found = importlib.util.find_spec("mujoco") and importlib.util.find_spec("mujoco.mjx")
    return Path(found.origin).parent / "test_data" / "humanoid" / "humanoid.xml" if found else None


def controls(worlds: int, actuators: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(-0.4, 0.4, (worlds, actuators)).astype("float32")


def robot(worlds: int) -> Iterator[Check | Timing]:
    """Whatever its motors do, a robot's centre of mass falls freely. It is timed once it has come down."""
    scene = js.load_model(path) if (path := humanoid()) else quadruped()
    start = js.replicate(scene.build(), worlds)
    if path:
        start = jax.vmap(js.set_control, (0, None, 0))(start, scene.models[0], controls(worlds, 21))
    run, seconds = compiled(lambda batch: js.advance(batch if path else jax.vmap(trot)(batch), STEPS), start)
    aloft = after(run, start.replace(gravity=-start.gravity), 0.4)  # far from the ground
    end = run(aloft)

    def rising(batch: js.State) -> np.ndarray:
        mass = np.asarray(batch.bodies.mass) * np.asarray(start.bodies.awake)
        return (mass * np.asarray(batch.bodies.velocity[..., 2])).sum(1) / mass.sum(1)

    name = "humanoid" if path else "quadruped"
    acceleration = (rising(end) - rising(aloft)) / (end.time - aloft.time)
    yield Check(f"the {name}'s centre of mass falls with g", worst(acceleration / GRAVITY - 1), 0.01)
    yield Timing(name, per_step(functools.partial(run, after(run, start, 0.4))), seconds)


def gradient(worlds: int) -> Iterator[Check | Timing]:
    (batch, speeds), friction, steps = loose_boxes(worlds, 0.05), workloads.towers(1, 0)[0].friction, 3 * STEPS

    def reach(velocity: jax.Array, batch: js.State) -> jax.Array:
        end = js.advance(batch.replace(bodies=batch.bodies.replace(velocity=velocity)), steps)
        return end.bodies.position[..., 0].sum()

    run, seconds = compiled(jax.grad(reach), batch.bodies.velocity, batch)
    work = functools.partial(run, batch.bodies.velocity, batch)
    yield Check("a slide's derivative is v / μg", worst(work()[:, 1:, 0] / (speeds / (friction * GRAVITY)) - 1), 0.03)
    yield Timing("gradient of 20 sliding boxes, in a sixteenth of the worlds", per_step(work, steps), seconds)


def mjx_towers(worlds: int) -> Iterator[Timing]:
    batch = workloads.towers(worlds, 1)
    engine, steps = peers.mujoco_jax(batch), batch[0].timed_steps
    yield Timing("towers in MJX", per_step(functools.partial(engine.start().advance, steps), steps), engine.compile_s)


def mjx_humanoid(worlds: int) -> Iterator[Timing]:
    import mujoco
    from mujoco import mjx

    source = mujoco.MjModel.from_xml_path(str(humanoid()))
    model, blank = mjx.put_model(source, impl="jax"), mjx.make_data(source, impl="jax")
    data = jax.vmap(lambda ctrl: blank.replace(ctrl=ctrl))(jnp.asarray(controls(worlds, source.nu)))
    step = jax.vmap(functools.partial(mjx.step, model))
    run, seconds = compiled(lambda data: jax.lax.fori_loop(0, STEPS, lambda _, data: step(data), data), data)
    for _ in range(round(0.4 / source.opt.timestep / STEPS)):
        data = run(data)
    yield Timing("humanoid in MJX", per_step(functools.partial(run, data)), seconds)


def report(worlds: int, results: list[Check | Timing]) -> bool:
    """Prints the two tables, and returns whether all checks passed."""
    checks = [result for result in results if isinstance(result, Check)]
    timings = {result.what: result for result in results if isinstance(result, Timing)}
    print(f"\n{jax.devices()[0].device_kind}, jax {jax.__version__}\n\n| check | error | limit |\n|---|---|---|")
    for what, error, limit in checks:
        print(f"| {what} | {error:.2g}{'' if error <= limit else ' FAILED'} | {limit:g} |")
    print(f"\n| {worlds:,} worlds | ms per step | / MJX | first call, s |\n|---|---|---|---|")
    for what, milliseconds, seconds in timings.values():
        peer = timings.get(f"{what.split(',')[0]} in MJX")
        ratio = f"{milliseconds / peer.milliseconds:.2g}" if peer else ""
        print(f"| {what} | {milliseconds:.3g} | {ratio} | {f'{seconds:.0f}' if seconds else ''} |")
    return all(check.error <= check.limit for check in checks)


def main() -> None:
    cases = {"boxes": boxes, "gradient": lambda worlds: gradient(max(worlds // 16, 1)), "robot": robot}
    cases |= {"mjx_towers": mjx_towers, "mjx_humanoid": mjx_humanoid} if humanoid() else {}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--worlds", type=int, default=4096)
    parser.add_argument("--only", choices=cases, nargs="+", default=list(cases))
    options, began, results = parser.parse_args(), time.perf_counter(), []
    if options.worlds < 2:
        parser.error("--worlds must be at least 2")
    for name in options.only:
        if time.perf_counter() - began > LATEST_START:
            print(f"{name} was left out for lack of time. Run it with --only {name}.")
            continue
        results += cases[name](options.worlds)
        print(f"{name} ended after {time.perf_counter() - began:.0f} s", flush=True)
    sys.exit(0 if report(options.worlds, results) else "A check failed, so do not rely on this device.")


if __name__ == "__main__":
    main()
