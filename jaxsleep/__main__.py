"""Implements the `jaxsleep` command."""

import argparse
import math
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from jaxsleep._base.status import SimulationError
from jaxsleep._edits.bodies import set_body
from jaxsleep._geometry.shapes.box import Box
from jaxsleep._geometry.shapes.sphere import Sphere
from jaxsleep._pipeline.frames import Frames, default_frame
from jaxsleep._pipeline.rollout import advance
from jaxsleep._scene.load_model import load_model
from jaxsleep._scene.models.controls import set_actuators, set_control
from jaxsleep._scene.models.coordinates import set_coordinates
from jaxsleep._scene.scene import Scene
from jaxsleep._state.state import State
from jaxsleep._tools.diagnostics import check
from jaxsleep._viewer.optional import require
from jaxsleep._viewer.replay import show

_STEPS_PER_FRAME = 4  # 60 frames a second
_FRAME_SECONDS = 1 / 30  # s between the frames of a model's replay, unless that exceeds _MOST_FRAMES
_MOST_FRAMES = 1000
_LINES = 10  # progress lines that `run` prints


def _towers() -> State:
    scene = Scene(dt=1 / 240)
    scene.add_ground(friction=0.7)
    spots = np.array([(0.5 * k - 0.75, 0, 0.05 + 0.1005 * i) for k in range(4) for i in range(5)])
    scene.add_body(Box((0.05, 0.05, 0.05)), spots, friction=0.7)
    scene.add_body(Sphere(0.08), (-0.25, -1.6, 0.08), density=3000, friction=0.3, name="ball")
    return scene.build()


def _awake(state: State) -> int:
    return int(np.count_nonzero(np.asarray(state.bodies.awake)))


def _report(state: State, message: str) -> None:
    print(f"{float(state.time):5.2f} s  {_awake(state):2} awake  {message}", flush=True)


def _watch(state: State, steps: int) -> list[State]:
    """Advances frame by frame, and prints when bodies wake or fall asleep.

    It uses `advance`, which unlike `rollout` compiles once for any number of steps.
    """
    states = [state]
    for _ in range(steps // _STEPS_PER_FRAME):
        states.append(advance(states[-1], _STEPS_PER_FRAME))
        if change := _awake(states[-1]) - _awake(states[-2]):
            one, many = ("wakes", "wake") if change > 0 else ("falls asleep", "fall asleep")
            _report(states[-1], f"One body {one}." if abs(change) == 1 else f"{abs(change)} bodies {many}.")
    return states[1:]


def _replay_path(given: Path | None) -> Path | None:
    """Checks that the replay can be written, so that the command fails before it compiles and not after."""
    if given is None:
        return None
    path = given.expanduser()
    try:
        require("viser", "--html")
    except ModuleNotFoundError as error:
        sys.exit(f"jaxsleep: {error}")
    if not path.parent.is_dir():
        sys.exit(f"jaxsleep: the folder {path.parent} does not exist. Create it, or give --html another file.")
    if path.is_dir():
        sys.exit(f"jaxsleep: {path} is a folder. Give --html a file, such as {path / 'towers.html'}.")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        sys.exit(f"jaxsleep: you may not write to {path}. Give --html another file.")
    return path


def _save_replay(path: Path, start: State, frames: list[Frames]) -> None:
    show(start, jax.tree.map(lambda *parts: np.stack(parts), *frames)).save(path)
    print(f"Saved the replay. Open {path} in a browser.")


def _demo(arguments: argparse.Namespace) -> None:
    path = _replay_path(arguments.html)
    start = _towers()
    _report(start, "Four towers of five boxes and a ball are set down.")
    states = _watch(start, 240)
    kicked = set_body(states[-1], "ball", velocity=(0, 4, 0))
    _report(kicked, "The ball is kicked at a tower.")
    states += _watch(kicked, 720)
    check(states[-1])
    _report(states[-1], "The ball rolls on.")

    woken = np.any([state.bodies.awake for state in states if state.time > kicked.time], 0)
    undisturbed = np.asarray(kicked.bodies.dynamic) & ~woken
    print(f"{undisturbed.sum()} boxes slept through the crash, and were not simulated.")
    if path is None:
        print("To watch it, run: jaxsleep demo --html towers.html")
    else:
        _save_replay(path, start, list(map(default_frame, states)))


def _load(arguments: argparse.Namespace) -> State:
    try:
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            scene = load_model(arguments.model, contacts=arguments.contacts, ignore=arguments.ignore)
        for warning in caught:
            print(f"jaxsleep: {warning.message}", file=sys.stderr)
        state, model = scene.build(), scene.models[0]
        key = None if arguments.keyframe is None else model.keyframes[arguments.keyframe]
    except (OSError, ValueError, ModuleNotFoundError, KeyError) as error:
        sys.exit(f"jaxsleep: {error.args[0] if isinstance(error, KeyError) else error}")
    if key is None:
        return state
    state = set_actuators(set_coordinates(state, model, key.qpos, key.qvel), model, activation=key.act)
    return set_control(state, model, key.ctrl)


def _run(arguments: argparse.Namespace) -> None:
    path, start = _replay_path(arguments.html), _load(arguments)
    dt, state = float(start.dt), start
    steps = max(1, round(arguments.seconds / dt))
    every = max(1, round(_FRAME_SECONDS / dt), math.ceil(steps / _MOST_FRAMES))
    frames, reported = [default_frame(start)], 0
    for done in range(0, steps, every):
        state = advance(state, min(every, steps - done))
        frames += [default_frame(state)] * (path is not None)
        if done + every >= steps or int(state.status) or _LINES * (done + every) >= (reported + 1) * steps:
            _report(state, f"of {int(state.bodies.dynamic.sum())} bodies")
            reported = _LINES * (done + every) // steps
        if int(state.status):
            break
    if path is not None:
        _save_replay(path, start, frames)
    try:
        check(state)
    except SimulationError as error:
        sys.exit(f"jaxsleep: {error}")


def _seconds(text: str) -> float:
    if not 0 < (seconds := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number, got {text}")
    return seconds


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command with these arguments, or with those of the process."""
    parser = argparse.ArgumentParser(prog="jaxsleep", description="Rigid-body physics in which resting things sleep.")
    commands = parser.add_subparsers(title="commands", required=True)
    about = "four towers fall asleep, and a ball wakes one"
    demo = commands.add_parser("demo", help=about, description=f"{about.capitalize()}.")
    about = "simulates an MJCF or URDF file (needs the models extra)"
    run = commands.add_parser("run", help=about, description=f"It {about}.")
    run.add_argument("model", metavar="MODEL", type=Path, help="the file")
    run.add_argument("--seconds", metavar="S", type=_seconds, default=5.0, help="simulated time (default 5)")
    run.add_argument("--keyframe", metavar="NAME", help="start from this keyframe")
    run.add_argument("--contacts", choices=("file", "rigid"), default="file", help="give way as in MuJoCo, or are hard")
    run.add_argument("--ignore", metavar="FEATURE", nargs="+", default=(), help="leave out what is not simulated")
    for command, function in ((demo, _demo), (run, _run)):
        command.add_argument("--html", metavar="FILE", type=Path, help="save the replay there (needs the viewer extra)")
        command.set_defaults(run=function)
    parsed = parser.parse_args(arguments)
    parsed.run(parsed)


if __name__ == "__main__":
    main()
