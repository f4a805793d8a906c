"""Turns the meshes of soft bodies into tables."""
