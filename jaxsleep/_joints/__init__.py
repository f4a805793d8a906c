"""Implements the kinematics, dynamics and solvers of joints, for the step and for edits."""
