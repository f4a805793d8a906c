"""Collects the joints and sites of a scene, and lays them out in tables."""
