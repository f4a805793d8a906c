"""Times jaxsleep and its peers in one run, and prints each ratio beside its limit. Needs the `benchmark` extra.

python examples/benchmarks/run.py                  # everything, in about two hours on two cores
python examples/benchmarks/run.py towers warehouse --plot cost.png
"""

import argparse
import functools
import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from jaxsleep._runtime.codegen import toolchain
from plot import plot_costs
from starts import HUMANOID

Row = tuple[str, float, float]  # what, the figure, its limit
LOOPS = "advance", "step"  # see race.py


@functools.cache
def run(script: str, *arguments: object, **variables: str) -> dict[str, float]:
    command = [sys.executable, str(Path(__file__).with_name(script)), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    if result.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr}")
    figures = json.loads(result.stdout.splitlines()[-1])
    print(*arguments, {k: round(v, 3) for k, v in figures.items() if isinstance(v, float)}, flush=True)
    return figures


def against_native(scene: str, limits: dict[str, float]) -> Iterator[Row]:
    ms = run("race.py", *scene.split())
    for (share, limit), how in itertools.product(limits.items(), LOOPS):
        native = min(ms[f"{share} Rapier"], ms[f"{share} MuJoCo"])
        yield f"{scene}, {share} awake, {how} / native", ms[f"{share} {how}"] / native, limit


def against_all_awake(scene: str, limits: dict[str, float]) -> Iterator[Row]:
    ms = run("race.py", scene)
    for (share, limit), how in itertools.product(limits.items(), LOOPS):
        yield f"{scene}, {share} awake / all awake, {how}", ms[f"{share} {how}"] / ms[f"100% {how}"], limit


def towers() -> Iterator[Row]:
    yield from against_native("towers", {"100%": 0.4, "10%": 0.5, "2%": 1})
    yield from against_all_awake("towers", {"10%": 0.2, "2%": 0.08, "0%": 0.02})


def avx2() -> Iterator[Row]:
    if "+avx512f" in toolchain.processor().features:
        yield from against_native("towers --avx2", {"100%": math.inf, "10%": math.inf, "2%": math.inf})


def warehouse() -> Iterator[Row]:
    yield from against_native("warehouse", {"100%": 0.6, "10%": 1})
    yield from against_all_awake("warehouse", {"10%": 0.2, "2%": 0.08, "0%": 0.04})


def small() -> Iterator[Row]:
    for scene in ("pyramid", "pile", "one_world"):
        yield from against_native(scene, {"100%": 1.5})


def starts() -> Iterator[Row]:
    """Each list of first calls shares a cache, which is empty before the first."""
    mjx = run("measure.py", "mjx")["first call, s"]
    series = [
        [("step boxes 64 20 24", "boxes", 0.8), ("step boxes 300 500 100", "other sizes", 0.2)],
        [
            ("gradient boxes 64 20 240", "gradient", 2),
            ("other_gradient boxes 64 20 240", "another loss", 0.4),
            ("gradient boxes 10 100 100", "gradient, other sizes", 0.4),
        ],
        *[[("step humanoid 64 0 24", "humanoid", 2)], [("gradient humanoid 64 0 240", "humanoid's gradient", 5)]]
        * HUMANOID.exists(),
    ]
    for calls in series:
        with tempfile.TemporaryDirectory() as cache:
            for arguments, what, limit in calls:
                seconds = run("starts.py", *arguments.split(), JAXSLEEP_CACHE_DIR=cache)["s"]
                yield f"{what} / MJX's first call", seconds / mjx, limit


def overheads() -> Iterator[Row]:
    ours, mjx = run("measure.py", "towers"), run("measure.py", "mjx")
    yield "all awake / MJX, per world", (ours["100%"] / 1024) / (mjx["100%"] / 64), 0.1
    yield "sleep on / sleep off", ours["100%"] / ours["sleep off"], 1.1
    yield "state, MB", ours["state, MB"], 100
    for edit in ("forces", "resets"):
        yield f"10% awake with {edit} / without", ours[f"10%, {edit}"] / ours["10%"], 1.5


def scaling() -> Iterator[Row]:
    ours = run("measure.py", "scaling")
    for figure in ("resting", "falling", "memory, MB"):
        yield (
            f"10,000 boxes / 1,000, {figure.removesuffix(', MB')}",
            ours[f"10000 {figure}"] / ours[f"1000 {figure}"],
            15,
        )
    yield "building 4,000 hulls and joints / 400", ours["4000 building, s"] / ours["400 building, s"], 15


def gradient() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as cache:
        box = run("gradients.py", "sliding", JAXSLEEP_CACHE_DIR=cache)
    theirs, ours, memory = (run("gradients.py", name) for name in ("sliding_mjx", "towers", "memory"))
    yield "sliding box, worst error", box["worst error"], 0.02
    yield "sliding box / MJX's jacfwd", box["ms"] / theirs["ms"], 0.25
    yield "towers in 64 worlds / forward run", ours["gradient"] / ours["forward"], 6
    yield "the same at 10% awake / all awake", ours["10%"] / ours["gradient"], 0.25
    arm = run("gradients.py", "arm")
    yield "arm among 300 boxes / among 30", arm["300 boxes"] / arm["30 boxes"], 2
    yield "memory, 10,000 steps / 100", memory["10000"] / memory["100"], 12


def devices() -> Iterator[Row]:
    for name in ("two_cores", "two_devices"):
        yield (
            f"{name.replace('_', ' ')} / one core",
            run("measure.py", name)["100%"] / run("measure.py", "one_core")["100%"],
            1 / 1.6,
        )


def terrain() -> Iterator[Row]:
    ms = run("terrain.py")
    yield "step / Rapier's", ms["step"] / ms["Rapier step"], 1.5
    yield "10,000 rays / Rapier's", ms["rays"] / ms["Rapier rays"], 1.5
    for what, how in itertools.product(("step", "rays"), ("wider", "finer")):
        yield f"{what}, ten times the triangles, {how}", ms[f"{what}, {how}"] / ms[what], 2


def robots() -> Iterator[Row]:
    ms = run("robots.py")
    yield "arm among 300 boxes / MuJoCo's", ms["300 boxes"] / ms["300 boxes, MuJoCo"], 0.5
    yield "arm among 30 boxes / MJX's", ms["30 boxes"] / ms["30 boxes, MJX"], 0.1
    for case in (f"links in {worlds}, {how}" for worlds in (1, 64) for how in ("reduced", "impulses")):
        yield f"100 {case} / 10", ms[f"100 {case}"] / ms[f"10 {case}"], 12
    if HUMANOID.exists():
        for name, (worlds, limit) in itertools.product(("humanoid", "Go1"), {256: 0.7, 1: 4}.items()):
            case = f"{name} in {worlds}"
            yield f"{case} / MuJoCo's", ms[case] / ms[f"{case}, MuJoCo"], limit
        yield "humanoid in 64 / MJX's", ms["humanoid, forward"] / ms["humanoid in 64, MJX"], 1
        yield "humanoid's gradient / forward run", ms["humanoid, gradient"] / ms["humanoid, forward"], 8


def census() -> Iterator[Row]:
    counts = run("census.py")
    yield "share of public models that are refused", counts["refused"] / counts["models"], 0.05
    for controls in ("full", "tenth"):
        yield f"share that differ, {controls} controls", counts[controls] / counts["stepped"], 0.1


def environments() -> Iterator[Row]:
    rates, ms = run("environments.py", "ant"), run("environments.py", "clutter")
    for how in ("jit", "vector"):
        yield f"Gymnasium's Ant steps per second / {how}", max(rates["sync"], rates["async"]) / rates[how], 1 / 5
    yield "MJX's / jit", rates["MJX"] / rates["jit"], 1 / 5
    for name in ("Push", "Pick"):
        yield f"{name} among 300 / among 30", ms[f"{name} 300"] / ms[f"{name} 30"], 1.5


def learning() -> Iterator[Row]:
    hopper, ant = run("learning.py", "hopper"), run("learning.py", "ant")
    yield "PPO on Hopper, s to a return of 2,000", hopper["s to 2,000"], 600
    yield "share of that return lost in Gymnasium", 1 - hopper["share in Gymnasium"], 0.3
    yield "Ant, PPO's return / that of gradients", ant["PPO"] / ant["SHAC"], 1


def waits() -> Iterator[Row]:
    counts = run("waits.py")
    for name, limit in {"towers 100%": 20, "towers 10%": 20, "quadruped": 25, "Go1": 25}.items():
        if f"{name} waits" in counts:
            yield f"{name}, an accelerator's waits in a step", counts[f"{name} waits"], limit
    yield "its work at 10% awake / all awake", counts["towers 10% work"] / counts["towers 100% work"], 1 / 3


def cloth() -> Iterator[Row]:
    ms = run("drapes.py")
    yield "awake / native", ms["awake"] / min(ms["Rapier"], ms["MuJoCo"]), 1.5
    yield "asleep / awake", ms["asleep"] / ms["awake"], 0.05


def replays() -> Iterator[Row]:
    for what, figure in run("replays.py").items():
        yield what, figure, math.inf


SECTIONS = (
    towers,
    warehouse,
    small,
    avx2,
    starts,
    overheads,
    scaling,
    gradient,
    devices,
    terrain,
    robots,
    census,
    cloth,
    waits,
    replays,
    environments,
    learning,
)


def main() -> None:
    sections = {section.__name__: section for section in SECTIONS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="section", help=", ".join(sections))
    parser.add_argument("--plot", metavar="FILE", help="draw the cost of towers and warehouse against the awake share")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections):
        parser.error(f"unknown section {unknown.pop()!r}; choose from {', '.join(sections)}")
    print(*(f"{package} {version(package)}" for package in ("jax", "rapier3d", "mujoco-core")), sep=", ")
    rows = [(name, *row) for name in options.sections or sections for row in sections[name]()]
    for name, what, figure, limit in rows:
        print(f"{name:10} {what:44} {figure:8.3f}   limit {limit:<5.3g} {'' if figure <= limit else 'MISSED'}")
    if options.plot:
        plot_costs({scene: run("race.py", scene) for scene in ("towers", "warehouse")}, options.plot)


if __name__ == "__main__":
    main()
