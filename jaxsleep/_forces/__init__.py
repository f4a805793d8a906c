"""Computes the forces of a model file that no joint applies: of actuators, spatial tendons and fluids."""
