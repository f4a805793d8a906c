"""Measures the files of replays, and the time of `show` and `save`. Prints one JSON line."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import jaxsleep as js
import workloads
from scenes import build
from terrain import TERRAINS, falling, hills, milliseconds

STEPS, EVERY = 480, 4


def recorded(batch: list[workloads.Workload]) -> tuple[js.State, Any]:
    return js.rollout(build(batch), STEPS, every=EVERY)


def replays() -> Iterator[tuple[str, js.State, Any]]:
    yield "towers", *recorded(workloads.towers(1, 0))
    yield "terrain", falling(*hills(*TERRAINS[""])), None
    state, frames = recorded(workloads.warehouse(10_000, 0))
    yield "warehouse", state, frames
    jolts = np.random.default_rng(0).uniform(0, 0.1, frames.position.shape).astype("float32")
    yield "shaken", state, frames.replace(position=frames.position + jolts * frames.awake[:1, :, None])


def measured(name: str, state: js.State, frames: Any, path: Path) -> dict[str, float]:
    def save() -> None:
        js.show(state, frames).save(path)

    save()  # The first call imports and compiles.
    return {f"{name}, s": milliseconds(save) / 1e3, f"{name}, MB": path.stat().st_size / 1e6}


def main() -> None:
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        for replay in replays():
            figures |= measured(*replay, Path(folder, "replay.html"))
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
