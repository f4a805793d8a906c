"""Times robots beside MuJoCo and MJX, which load the same files. Prints milliseconds per step.

The arm does the whole job of examples/warehouse_robot.py. MJX, which costs the same at any moment, is timed on a part
of it. The humanoid and the Go1 flail under random controls, with sleep off. All get a new control every ten steps.
"""

import dataclasses
import functools
import itertools
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco.batch import Batch

import jaxsleep as js
from starts import HUMANOID

sys.path.append(str(Path(__file__).parents[1]))
import warehouse_robot as job  # noqa: E402

WORLDS, BATCH, HOLD, ROUNDS = 64, 256, 10, 5
GO1 = HUMANOID.parents[1] / "go1" / "go1.xml"
Timed = Callable[[], float]


def milliseconds(function: Callable[[], Any], steps: int) -> float:
    start = time.perf_counter()
    jax.block_until_ready(function())
    return 1e3 * (time.perf_counter() - start) / steps


@dataclasses.dataclass
class Task:
    path: Path
    qpos: np.ndarray  # the first of each world
    controls: np.ndarray  # (time, world, actuator)
    misses: Callable[[Any], Any]  # from the last `qpos`, a vector for each world that should be shorter than 1

    def __post_init__(self) -> None:
        self.qpos, self.controls = self.qpos.astype("float32"), self.controls.astype("float32")
        self.steps = len(self.controls) * HOLD

    def verify(self, qpos: np.ndarray) -> float:
        """Returns the share of worlds that end as they should."""
        return float(np.mean(np.linalg.norm(self.misses(qpos), axis=1) < 1))

    def model(self, **options: Any) -> Any:
        model = mujoco.MjModel.from_xml_path(str(self.path))
        for name, value in options.items():
            setattr(model.opt, name, value)
        return model


def warehouse(folder: Path, boxes: int, worlds: int = WORLDS) -> Task:
    places = job.stock(boxes)
    box = f'<freejoint/><geom type="box" size="{job.HALF} {job.HALF} {job.HALF}" mass="0.2" friction="0.5"/>'
    bodies = "".join(f'<body pos="{x} {y} {z}">{box}</body>' for x, y, z in places.reshape(-1, 3))
    caps = {"max_contact_points": 4 * boxes + 16, "max_geom_pairs": boxes + 8}  # only MJX reads these
    custom = "".join(f'<numeric name="{name}" data="{value}"/>' for name, value in caps.items())
    (path := folder / f"{boxes}.xml").write_text(
        f'<mujoco><include file="{job.ARM.resolve()}"/><option integrator="implicitfast" jacobian="auto"/>'
        f'<size memory="16M"/><custom>{custom}</custom>'
        f'<worldbody><geom type="plane" size="0 0 1" friction="0.5"/>{bodies}</worldbody></mujoco>'
    )
    source, goals = job.orders(places, worlds)
    tables, steps = jax.vmap(job.waypoints)(places[source, -1], goals), jnp.arange(0, 9 * job.PHASE, HOLD)
    controls = np.asarray(jax.vmap(jax.vmap(job.control, (0, None)), (None, 0))(tables, steps))
    qpos = np.tile(mujoco.MjModel.from_xml_path(str(path)).qpos0, (worlds, 1))
    qpos[:, :9] = np.c_[controls[0], controls[0, :, -1]]

    def misses(qpos: Any) -> Any:
        return (qpos[:, 9:].reshape(worlds, -1, job.LEVELS, 7)[np.arange(worlds), source, -1, :3] - goals) / 0.02

    return Task(path, qpos, controls, misses)


def flailing(path: Path, worlds: int) -> Task:
    """The controls lie within 0.4 of zero, or of those of the keyframe "home"."""
    model = mujoco.MjModel.from_xml_path(str(path))
    qpos, control = (model.key("home").qpos, model.key("home").ctrl) if path == GO1 else (model.qpos0, 0)
    controls = control + np.random.default_rng(0).uniform(-0.4, 0.4, (40 if worlds > 1 else 400, worlds, model.nu))
    return Task(path, np.tile(qpos, (worlds, 1)), controls, lambda qpos: qpos[:, 2:3] - 1)


def chain(links: int, reduced: bool, worlds: int) -> tuple[Timed, float]:
    """Hinged links that are let go level. They collide with nothing."""
    scene, joint = js.Scene(sleep=js.Sleep(enabled=False)), js.HingeJoint((0, 1, 0), damping=0.01)
    places = np.arange(links)[:, None] * np.array([0.1, 0, 0])
    bodies = scene.add_body(js.Box((0.05, 0.01, 0.01)), places + (0.05, 0, 0), mass=0.1, collision_mask=0)
    for i in range(links):
        scene.add_joint(joint, bodies[i - 1] if i else None, bodies[i], anchor=places[i], reduced=reduced)
    start = js.replicate(scene.build(), worlds)
    reach = np.linalg.norm(js.advance(start, 240).bodies.position, axis=-1).max(1)
    return functools.partial(milliseconds, lambda: js.advance(start, 240), 240), float(np.mean(reach < 0.1 * links))


def prepared(task: Task, sleep: bool = True) -> tuple[Callable[[js.State, Any], js.State], js.State, Any]:
    """Returns a function of a batch and its controls, the first batch, and the model."""
    scene = js.load_model(task.path, sleep=js.Sleep(enabled=sleep))
    model, state = scene.models[0], scene.build()

    def hold(batch: js.State, control: jax.Array, steps: int = HOLD) -> js.State:
        return js.advance(jax.vmap(js.set_control, (0, None, 0))(batch, model, control), steps)

    @jax.jit
    def run(batch: js.State, controls: jax.Array) -> js.State:
        return jax.lax.scan(lambda batch, control: (hold(batch, control), None), batch, controls)[0]

    start = jax.vmap(js.set_coordinates, (None, None, 0))(state, model, task.qpos)
    return run, hold(start, task.controls[0], 30 * HOLD * sleep), model  # the boxes fall asleep


def differentiated(task: Task) -> dict[str, tuple[Timed, float]]:
    """The gradient of the final heights in all controls, and the same run without it."""
    run, start, model = prepared(task, sleep=False)

    def height(controls: jax.Array, batch: js.State) -> jax.Array:
        return js.get_coordinates(run(batch, controls), model)[0][:, 2].sum()

    def case(function: Any) -> tuple[Timed, float]:
        work = functools.partial(jax.jit(function), task.controls[:24], start)
        return functools.partial(milliseconds, work, 24 * HOLD), float(np.isfinite(work()).mean())

    return {"humanoid, forward": case(height), "humanoid, gradient": case(jax.grad(height))}


def in_jaxsleep(task: Task, sleep: bool = True) -> tuple[Timed, float]:
    """Also returns the share of worlds that end as they should."""
    run, start, model = prepared(task, sleep)
    js.check(end := run(start, task.controls))
    timed = functools.partial(milliseconds, lambda: run(start, task.controls), task.steps)
    return timed, task.verify(np.asarray(js.get_coordinates(end, model)[0]))


def in_mujoco(task: Task, sleep: bool = True) -> tuple[Timed, float]:
    flags = int(mujoco.mjtEnableBit.mjENBL_SLEEP) * sleep
    batch = Batch(task.model(enableflags=flags), len(task.qpos), nthread=min(len(task.qpos), 2), persistent=True)
    control = batch.bind("ctrl")

    def work() -> None:
        for control[:] in task.controls:
            batch.step(nstep=HOLD)

    def timed() -> float:
        batch.reset()
        batch.qpos[:], control[:] = task.qpos, task.controls[0]
        if sleep:
            batch.step(nstep=30 * HOLD)
        return milliseconds(work, task.steps)

    timed()
    return timed, task.verify(np.array(batch.qpos))


def in_mjx(task: Task, holds: int, iterations: int, searches: int) -> tuple[Timed, float]:
    from mujoco import mjx

    source = task.model(iterations=iterations, ls_iterations=searches)
    model, blank = mjx.put_model(source, impl="jax"), mjx.make_data(source, impl="jax")

    def step(carry: tuple[jax.Array, ...], control: jax.Array) -> tuple[tuple[jax.Array, ...], None]:
        data = mjx.step(model, blank.replace(qpos=carry[0], qvel=carry[1], qacc_warmstart=carry[2], ctrl=control))
        return (data.qpos, data.qvel, data.qacc_warmstart), None

    run = jax.jit(lambda *arguments: jax.lax.scan(jax.vmap(step), *arguments)[0][0])
    arguments = (task.qpos, *np.zeros((2, len(task.qpos), source.nv), "float32")), task.controls[:holds].repeat(HOLD, 0)
    return lambda: milliseconds(lambda: run(*arguments), holds * HOLD), task.verify(np.asarray(run(*arguments)))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        large, small = warehouse(Path(folder), 300), warehouse(Path(folder), 30)
        cases = {"300 boxes": in_jaxsleep(large), "300 boxes, MuJoCo": in_mujoco(large)}
        cases |= {"30 boxes": in_jaxsleep(small), "30 boxes, MuJoCo": in_mujoco(small)}
        cases["30 boxes, MJX"] = in_mjx(small, 1, 4, 8)[0], float("nan")  # with fewer iterations stacks explode
    for links, how, worlds in itertools.product((10, 100), ("reduced", "impulses"), (1, WORLDS)):
        cases[f"{links} links in {worlds}, {how}"] = chain(links, how == "reduced", worlds)
    if HUMANOID.exists():
        for (name, path), worlds in itertools.product({"humanoid": HUMANOID, "Go1": GO1}.items(), (BATCH, 1)):
            task, name = flailing(path, worlds), f"{name} in {worlds}"
            cases |= {name: in_jaxsleep(task, sleep=False), f"{name}, MuJoCo": in_mujoco(task, sleep=False)}
        task = flailing(HUMANOID, WORLDS)
        cases |= {"humanoid in 64, MJX": in_mjx(task, 10, 4, 8)} | differentiated(task)
    print("Worlds that ended as they should:", {name: share for name, (_, share) in cases.items()})
    rounds = [{name: timed() for name, (timed, _) in cases.items()} for _ in range(ROUNDS)]
    print(json.dumps({name: statistics.median(times[name] for times in rounds) for name in cases}))


if __name__ == "__main__":
    main()
