"""Defines the JAX primitives that `vmap` leaves whole, so that all worlds share one loop."""
