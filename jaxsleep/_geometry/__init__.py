"""Shapes, their mass and extent, and the manifold of each pairing. Nothing here knows of the state."""
