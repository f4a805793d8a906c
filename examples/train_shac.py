"""Trains a policy through the simulator's gradients, by short-horizon actor-critic. Needs the envs extra and optax."""

from training.command import main
from training.shac import SHAC

if __name__ == "__main__":
    main(SHAC(), "Ant", 5e5, __doc__)
