"""Detects collisions: the broad phase finds pairs, the narrow phase computes their manifolds, and CCD clamps motion."""
