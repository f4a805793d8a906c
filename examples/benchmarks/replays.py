"""Measures the files of replays, and the time of `show` and `save`. Prints one JSON line."""

import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import jaxsleep as js
import workloads
from scenes import build
from terrain import TERRAINS, falling, hills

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


def main() -> None:
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "replay.html")
        for name, state, frames in replays():
            for _ in range(2):  # The first call imports and compiles.
                start = time.perf_counter()
                js.show(state, frames).save(path)
            figures |= {f"{name}, s": time.perf_counter() - start, f"{name}, MB": path.stat().st_size / 1e6}
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
