"""Trains a policy with PPO. Needs the envs extra and optax."""

from training.command import main
from training.ppo import PPO

if __name__ == "__main__":
    main(PPO(), "Hopper", 5e6, __doc__)
