"""Times jaxsleep, Rapier and MuJoCo in turns on one scene. Prints milliseconds per step as one JSON line.

python race.py towers
"""

import argparse
import functools
import json
import statistics
import time
from collections.abc import Callable

import jax

import jaxsleep as js
import peers
import workloads
from jaxsleep._runtime.codegen import toolchain
from measure import Runner, copied, repeat
from scenes import build
from workloads import Workload

ROUNDS, ROUND_SECONDS = 9, 0.2
ALL = {"100%": 1}  # every how-many-th tower never sleeps
SHARES = ALL | {"33%": 3, "10%": 10, "2%": 50, "0%": 0}
SCENES: dict[str, tuple[Callable[[int], list[Workload]], dict[str, int]]] = {
    "towers": (functools.partial(workloads.towers, 1024), SHARES),
    "warehouse": (functools.partial(workloads.warehouse, 10_000), SHARES),
    "one_world": (functools.partial(workloads.towers, 1), ALL),
    "pyramid": (lambda _: workloads.pyramid(), ALL),
    "pile": (lambda _: workloads.pile(), ALL),
}

Timed = Callable[[], float]  # runs a workload's `timed_steps`, and returns the seconds that they took


@functools.cache
def in_one_call(steps: int) -> Runner:
    return jax.jit(mapped(lambda world: js.advance(world, steps)), donate_argnums=0)


@functools.cache
def step_by_step(steps: int) -> Runner:
    """As in a rollout that does something between the steps."""
    return jax.jit(mapped(lambda world: jax.lax.fori_loop(0, steps, lambda _, x: js.step(x), world)), donate_argnums=0)


def mapped(function: Runner) -> Runner:
    return lambda state: (jax.vmap(function) if state.steps.ndim else function)(state)


def check_share(awake: float, share: str) -> None:
    assert abs(awake - float(share[:-1]) / 100) < 0.005, f"{awake:.1%} are awake instead of {share}"


def in_jaxsleep(batch: list[Workload], runner: Runner, share: str) -> Timed:
    scene, state = batch[0], build(batch)
    if not scene.settle:
        js.check(runner(copied(state)))
        return lambda: repeat(runner, copied(state), 1)[1]
    state, _ = repeat(runner, state, 1 + round(scene.settle / scene.dt) // scene.timed_steps)
    js.check(state)
    check_share(float(state.bodies.awake[..., 1:].mean()), share)

    def timed() -> float:
        nonlocal state
        state, seconds = repeat(runner, state, 1)
        return seconds

    return timed


def in_peer(scene: Workload, engine: peers.Engine, share: str) -> list[Timed]:
    """One for each number of threads."""
    settled = engine.start()
    settled.advance(round(scene.settle / scene.dt))
    check_share(settled.awake_fraction(), share)

    def timed(threads: int) -> float:
        sim = settled if scene.settle else engine.start()
        sim.set_threads(threads)
        start = time.perf_counter()
        sim.advance(scene.timed_steps)
        return time.perf_counter() - start

    return [functools.partial(timed, threads) for threads in engine.threads]


def race(batch: list[Workload], share: str) -> dict[str, float]:
    """The median of each engine's rounds, on its best number of threads. The first call of a round warms the caches."""
    scene = batch[0]
    runners = {"advance": in_one_call, "step": step_by_step}
    cases = [(name, in_jaxsleep(batch, make(scene.timed_steps), share)) for name, make in runners.items()]
    for name, engine in (("Rapier", peers.rapier), ("MuJoCo", peers.mujoco_c)):
        cases += [(name, timed) for timed in in_peer(scene, engine(batch), share)]

    def one_round(timed: Timed) -> float:
        seconds = [timed()]
        while sum(seconds) < ROUND_SECONDS and len(seconds) < 50:
            seconds.append(timed())
        return 1e3 * statistics.fmean(seconds[1:] or seconds) / scene.timed_steps

    rounds = [[one_round(timed) for _, timed in cases] for _ in range(ROUNDS)]
    medians = [(name, statistics.median(times)) for (name, _), *times in zip(cases, *rounds, strict=True)]
    return {f"{share} {name}": min(ms for other, ms in medians if other == name) for name, _ in medians}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scene", choices=SCENES)
    parser.add_argument("--avx2", action="store_true", help="compile for an x86 processor that has no AVX-512")
    options = parser.parse_args()
    if options.avx2:
        older = toolchain.processor()._replace(name="haswell", features="+avx2")
        toolchain.processor = lambda: older
    make, shares = SCENES[options.scene]
    print(json.dumps({k: ms for share, every in shares.items() for k, ms in race(make(every), share).items()}))


if __name__ == "__main__":
    main()
