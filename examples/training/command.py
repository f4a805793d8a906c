"""Provides the command line that the trainers share."""

import argparse
from typing import Any

from jaxsleep import envs
from training.loop import Point, evaluator, replay, train


def plot_curve(curve: list[Point], title: str) -> Any:
    from matplotlib import pyplot as plt

    figure, axes = plt.subplots(figsize=(6, 3.5), layout="constrained")
    axes.plot([point.samples for point in curve], [point.mean_return for point in curve])
    axes.set(xlabel="samples", ylabel="return in training", title=title)
    return figure


def main(trainer: Any, task: str, samples: float, description: str) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("task", nargs="?", default=task, choices=envs.NAMES)
    parser.add_argument("--samples", type=float, default=samples)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--curve", metavar="FILE", help="save the learning curve, which needs the viewer extra")
    parser.add_argument("--html", metavar="FILE", help="save a replay, which needs that too")
    options = parser.parse_args()
    if not options.samples > 0:
        parser.error("--samples must be above 0")

    env = envs.make(options.task)
    curve, evaluate = train(env, trainer, options.samples, seed=options.seed), evaluator(env)
    first, last = (evaluate(point.policy)["return"] for point in (curve[0], curve[-1]))
    print(f"The return went from {first:.0f} to {last:.0f}.")
    print(f"That took {curve[-1].samples:,} samples and {curve[-1].seconds:.0f} s, compiling included.")
    if options.curve:
        plot_curve(curve, options.task).savefig(options.curve)
    if options.html:
        replay(env, curve[-1].policy).save(options.html)
