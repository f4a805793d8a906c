"""The `jaxsleep` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from jaxsleep._diagnostics import check
from jaxsleep._edits.bodies import set_body
from jaxsleep._frames import default_frame
from jaxsleep._geometry.shapes import Box, Sphere
from jaxsleep._rollout import advance
from jaxsleep._scene import Scene
from jaxsleep._state import State
from jaxsleep._viewer.extra import require
from jaxsleep._viewer.replay import show

_STEPS_PER_FRAME = 4  # 60 frames a second


def _towers() -> State:
    scene = Scene(dt=1 / 240)
    scene.add_ground(friction=0.7)
    spots = np.array([(0.5 * k - 0.75, 0, 0.05 + 0.1005 * i) for k in range(4) for i in range(5)])
    scene.add_body(Box((0.05, 0.05, 0.05)), spots, friction=0.7)
    scene.add_body(Sphere(0.08), (-0.25, -1.6, 0.08), density=3000, friction=0.3, name="ball")
    return scene.build()


def _awake(state: State) -> int:
    return int(np.count_nonzero(np.asarray(state.bodies.awake)))


def _tell(state: State, story: str) -> None:
    print(f"{float(state.time):5.2f} s  {_awake(state):2} awake  {story}", flush=True)


def _watch(state: State, steps: int) -> list[State]:
    """Tells who wakes and sleeps. Unlike `rollout`, `advance` compiles once for any number of steps."""
    states = [state]
    for _ in range(steps // _STEPS_PER_FRAME):
        states.append(advance(states[-1], _STEPS_PER_FRAME))
        if change := _awake(states[-1]) - _awake(states[-2]):
            one, many = ("wakes", "wake") if change > 0 else ("falls asleep", "fall asleep")
            _tell(states[-1], f"One body {one}." if abs(change) == 1 else f"{abs(change)} bodies {many}.")
    return states[1:]


def _check_replay_can_be_saved(path: Path) -> None:
    """Fails now rather than after the compilation."""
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


def _demo(arguments: argparse.Namespace) -> None:
    path = None if arguments.html is None else arguments.html.expanduser()
    if path is not None:
        _check_replay_can_be_saved(path)
    print("Compiling the step, which takes about half a minute ...", flush=True)
    start = advance(_towers(), 0)
    _tell(start, "Four towers of five boxes and a ball are set down.")
    states = _watch(start, 240)
    kicked = set_body(states[-1], "ball", velocity=(0, 4, 0))
    _tell(kicked, "The ball is kicked at a tower.")
    states += _watch(kicked, 720)
    check(states[-1])
    _tell(states[-1], "The ball rolls on.")

    frames = jax.tree.map(lambda *parts: np.stack(parts), *map(default_frame, states))
    undisturbed = np.asarray(kicked.bodies.dynamic) & ~frames.awake[frames.time > float(kicked.time)].any(0)
    print(f"{undisturbed.sum()} boxes slept through the crash, and were not simulated.")
    if path is None:
        print("To watch it, run: jaxsleep demo --html towers.html")
    else:
        show(start, frames).save(path)
        print(f"Saved the replay. Open {path} in a browser.")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="jaxsleep", description="Rigid-body physics in which resting things sleep.")
    commands = parser.add_subparsers(title="commands", required=True)
    about = "four towers fall asleep, and a ball wakes one"
    demo = commands.add_parser("demo", help=about, description=f"{about.capitalize()}.")
    demo.add_argument("--html", metavar="FILE", type=Path, help="save the replay there (needs the viewer extra)")
    demo.set_defaults(run=_demo)
    parsed = parser.parse_args(arguments)
    parsed.run(parsed)


if __name__ == "__main__":
    main()
