"""Times environments under random actions, with their observations, rewards and resets. Prints one JSON line.

python environments.py ant        # steps per second, beside Gymnasium and MJX
python environments.py clutter    # milliseconds per action
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable

import gymnasium
import jax
import numpy as np

from jaxsleep import envs

WORLDS, ROUNDS = 256, 3
Timed = Callable[[], float]  # takes some steps, and returns the seconds for each


def actions_for(steps: int, worlds: int, size: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).uniform(-1, 1, (steps, worlds, size)).astype("float32")


def seconds(work: Callable[[], object], steps: int) -> float:
    start = time.perf_counter()
    jax.block_until_ready(work())
    return (time.perf_counter() - start) / steps


def scanned(step: Callable, state: object, actions: np.ndarray) -> Timed:
    """Each call goes on from the last one."""
    run, states = jax.jit(lambda state: jax.lax.scan(step, state, actions), donate_argnums=0), [state]

    def work() -> object:
        states[0], results = run(states[0])
        return states[0], results

    work()
    return lambda: seconds(work, len(actions))


def in_jaxsleep(env: envs.Env, worlds: int, steps: int, seed: int = 0) -> Timed:
    batch = envs.wrap_for_training(env)

    def step(state: envs.EnvState, actions: jax.Array) -> tuple[envs.EnvState, object]:
        state = batch.step(state, actions)
        return state, (state.obs, state.reward)

    first = jax.jit(batch.reset)(jax.random.split(jax.random.key(seed), worlds))
    return scanned(step, first, actions_for(steps, worlds, env.action_size, seed))


def in_vector(vector: gymnasium.vector.VectorEnv, steps: int = 30) -> Timed:
    actions = actions_for(steps, *vector.action_space.shape, 0)
    vector.reset(seed=0)
    for action in actions:
        vector.step(action)
    return lambda: seconds(lambda: [vector.step(action)[1] for action in actions], steps)


def in_mjx() -> Timed:
    """Its physics alone, on the same file, with four solver iterations."""
    from mujoco import mjx

    source = gymnasium.make("Ant-v5").unwrapped.model
    source.opt.iterations, source.opt.ls_iterations = 4, 8
    model, blank = mjx.put_model(source, impl="jax"), mjx.make_data(source, impl="jax")

    def step(carry: tuple[jax.Array, ...], control: jax.Array) -> tuple[tuple[jax.Array, ...], None]:
        data = mjx.step(model, blank.replace(qpos=carry[0], qvel=carry[1], qacc_warmstart=carry[2], ctrl=control))
        return (data.qpos, data.qvel, data.qacc_warmstart), None

    first = np.tile(np.float32(source.qpos0), (WORLDS, 1)), *np.zeros((2, WORLDS, source.nv), "float32")
    timed = scanned(jax.vmap(step), first, actions_for(2, WORLDS, source.nu, 0).repeat(5, 0))
    return lambda: 5 * timed()


def medians(cases: dict[str, Timed]) -> dict[str, float]:
    rounds = [{name: timed() for name, timed in cases.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in cases}


def ant() -> dict[str, float]:
    """Gymnasium's asynchronous mode has a process for each world, so it gets few."""
    sizes = {"sync": WORLDS, "async": 16}
    cases = {mode: in_vector(gymnasium.make_vec("Ant-v5", size, mode)) for mode, size in sizes.items()}
    cases |= {"jit": in_jaxsleep(envs.make("Ant"), WORLDS, 50), "vector": in_vector(envs.vector("Ant", WORLDS))}
    return {name: sizes.get(name, WORLDS) / x for name, x in medians(cases | {"MJX": in_mjx()}).items()}


def clutter() -> dict[str, float]:
    tasks = [(name, objects) for name in ("Push", "Pick") for objects in (30, 300)]
    cases = {f"{name} {n}": in_jaxsleep(envs.make(name, objects=n), WORLDS, 50) for name, n in tasks}
    return {name: 1e3 * x for name, x in medians(cases).items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measurement", choices=(measurements := {"ant": ant, "clutter": clutter}))
    print(json.dumps(measurements[parser.parse_args().measurement]()))
