"""Runs the stages of a step in order, and runs many steps as a rollout."""
