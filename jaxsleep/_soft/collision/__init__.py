"""Finds and keeps the contacts of soft bodies."""
