"""Trains policies over three seeds, and prints one JSON line of their figures and medians. Times include compiling.

python learning.py hopper     # PPO; then its policy in Gymnasium's own Hopper
python learning.py ant        # PPO for ten minutes; then gradients, with a fifth of its samples
"""

import argparse
import json
import sys
from pathlib import Path

import gymnasium
import jax
import numpy as np

from jaxsleep import envs

sys.path.append(str(Path(__file__).parents[1]))
from training.loop import evaluator, train  # noqa: E402
from training.networks import Policy  # noqa: E402
from training.ppo import PPO  # noqa: E402
from training.shac import SHAC  # noqa: E402

MINUTES, HOPPER_SAMPLES = 10, 4e6


def in_gymnasium(name: str, policy: Policy, episodes: int = 32) -> float:
    vector, act = gymnasium.make_vec(f"{name}-v5", episodes, "sync"), jax.jit(Policy.__call__)
    obs, over, returns = vector.reset(seed=0)[0], np.zeros(episodes, bool), np.zeros(episodes)
    while not over.all():
        obs, reward, terminated, truncated, _ = vector.step(np.asarray(act(policy, obs)))
        returns, over = returns + reward * ~over, over | terminated | truncated
    return float(returns.mean())


def hopper(seed: int) -> dict[str, float]:
    env = envs.make("Hopper")
    curve = train(env, PPO(), HOPPER_SAMPLES, 60 * MINUTES, seed)
    seconds = next((point.seconds for point in curve if point.mean_return >= 2000), np.inf)
    here, there = evaluator(env)(curve[-1].policy)["return"], in_gymnasium("Hopper", curve[-1].policy)
    return {"s to 2,000": seconds, "s": curve[-1].seconds, "return": here, "share in Gymnasium": there / here}


def ant(seed: int) -> dict[str, float]:
    evaluate = evaluator(env := envs.make("Ant"))
    ppo = train(env, PPO(), seconds=60 * MINUTES, seed=seed)[-1]
    shac = train(env, SHAC(), ppo.samples / 5, seed=seed)[-1]
    figures = {"PPO": evaluate(ppo.policy)["return"], "SHAC": evaluate(shac.policy)["return"]}
    return figures | {"PPO samples": float(ppo.samples), "SHAC samples": float(shac.samples), "SHAC s": shac.seconds}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measurement", choices=(measurements := {"hopper": hopper, "ant": ant}))
    measure, runs = measurements[parser.parse_args().measurement], []
    for seed in range(3):
        runs.append(measure(seed))
        print(f"seed {seed}:", runs[-1], flush=True)
    each = {f"{name}, seed {seed}": float(x) for seed, run in enumerate(runs) for name, x in run.items()}
    print(json.dumps({name: float(np.median([run[name] for run in runs])) for name in runs[0]} | each))
