"""Computes the contact manifold of two convex shapes."""
