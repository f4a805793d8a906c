"""Defines the tables of a state, the handles into them, and batches of worlds."""
