"""Checks and times a simulation, with fault reports, gradient checks and profiles."""
