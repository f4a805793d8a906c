"""Reads and changes soft bodies between steps."""
