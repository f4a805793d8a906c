"""Reads the sensors of a model, as functions of the state. They add nothing to a step."""
