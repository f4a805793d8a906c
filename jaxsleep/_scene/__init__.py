"""Builds a state from shapes, joints, soft bodies and model files."""
