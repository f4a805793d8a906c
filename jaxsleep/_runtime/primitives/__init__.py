"""Defines JAX primitives whose batching rules fold the mapped axis into the worlds, so that all share one loop."""
