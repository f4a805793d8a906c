"""Loads each model of five public packages that MuJoCo loads, and steps it beside MuJoCo. Prints the counts.

pip install --no-deps gymnasium dm-control gymnasium-robotics robosuite example-robot-data
python census.py [part of a path ...]
"""

import importlib.metadata
import json
import multiprocessing
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import mujoco
import numpy as np

import jaxsleep as js

PACKAGES = "gymnasium", "dm-control", "gymnasium-robotics", "robosuite", "example-robot-data"
CONTROLS = {"full": 1, "tenth": 0.1}  # fractions of a control that is drawn from its whole range, or from ±1
SECONDS, TOLERANCE, NUDGE = 0.2, 0.05, 1e-4


class Outcome(NamedTuple):
    refusal: str = ""
    errors: tuple[float, ...] = ()  # in qpos, for each of the `CONTROLS`; none for a model that stands still
    own_errors: tuple[float, ...] = ()  # of MuJoCo against itself, from a start that is nudged
    overlap: float = 0  # m, at the start


def model_files() -> dict[str, Path]:
    files = (file for package in PACKAGES for file in importlib.metadata.files(package) or ())
    return {str(file): Path(file.locate()) for file in files if file.suffix in (".xml", ".urdf")}


def in_mujoco(m: Any, control: np.ndarray, steps: int, nudge: float = 0) -> np.ndarray:
    data = mujoco.MjData(m)
    mujoco.mj_integratePos(m, data.qpos, np.random.default_rng(1).uniform(-1, 1, m.nv), nudge)
    data.ctrl = control
    mujoco.mj_step(m, data, steps)
    return data.qpos


def distance(m: Any, ours: np.ndarray, theirs: np.ndarray) -> float:
    """Returns the largest difference in qpos, in which a quaternion equals its negative."""
    ours = np.array(ours)
    for kind, start in zip(m.jnt_type, m.jnt_qposadr, strict=True):
        if kind in (mujoco.mjtJoint.mjJNT_FREE, mujoco.mjtJoint.mjJNT_BALL):
            own = slice(start + 3, start + 7) if kind == mujoco.mjtJoint.mjJNT_FREE else slice(start, start + 4)
            ours[own] *= np.copysign(1, ours[own] @ theirs[own])
    return float(np.nan_to_num(abs(ours - theirs).max(initial=0), nan=np.inf))


def examine(path: Path) -> Outcome | None:
    """Holds each control throughout. Returns nothing if MuJoCo refuses the file."""
    mujoco.set_mju_user_warning(lambda _: None)
    try:
        m = mujoco.MjModel.from_xml_path(str(path))
    except ValueError:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            scene = js.load_model(path)
    except ValueError as error:
        return Outcome(str(error).split(": ", 1)[-1])
    ranges = np.where(m.actuator_ctrllimited[:, None], m.actuator_ctrlrange, [-1, 1])
    control, steps = np.random.default_rng(0).uniform(*ranges.T), round(SECONDS / m.opt.timestep)
    if not m.nq or (not m.nu and distance(m, m.qpos0, in_mujoco(m, control, steps)) < 1e-3):
        return Outcome()
    model, start = scene.models[0], scene.build()

    def compared(control: np.ndarray) -> tuple[float, float]:
        ours = js.get_coordinates(js.advance(js.set_control(start, model, control), steps), model)[0]
        theirs = in_mujoco(m, control, steps)
        return distance(m, ours, theirs), distance(m, in_mujoco(m, control, steps, NUDGE), theirs)

    mujoco.mj_forward(m, data := mujoco.MjData(m))
    errors, own_errors = zip(*(compared(control * fraction) for fraction in CONTROLS.values()), strict=True)
    return Outcome("", errors, own_errors, abs(float(data.contact.dist.min(initial=0))))


def main() -> None:
    files = {name: path for name, path in model_files().items() if any(x in name for x in sys.argv[1:] or [""])}
    outcomes = {}
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), max_tasks_per_child=200) as pool:
        for name, outcome in zip(files, pool.map(examine, files.values()), strict=True):
            if outcome is None:
                continue
            outcomes[name] = outcome
            if outcome.refusal:
                print(f"{name} is refused: {outcome.refusal}", flush=True)
            elif max(outcome.errors, default=0) > TOLERANCE:
                ours, own = np.round(outcome.errors, 3), np.round(outcome.own_errors, 3)
                print(f"{name} differs by {ours}, MuJoCo by {own}; overlap {1e3 * outcome.overlap:.0f} mm", flush=True)
    errors = np.array([x.errors for x in outcomes.values() if x.errors])
    counts = {"models": len(outcomes), "refused": sum(bool(x.refusal) for x in outcomes.values())}
    counts |= {"stepped": len(errors)} | dict(zip(CONTROLS, (errors > TOLERANCE).sum(0), strict=True))
    print(json.dumps({name: float(count) for name, count in counts.items()}))


if __name__ == "__main__":
    main()
