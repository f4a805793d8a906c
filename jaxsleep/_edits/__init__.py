"""Reads and changes bodies, joints and soft bodies between steps."""
