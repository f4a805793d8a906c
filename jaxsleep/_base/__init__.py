"""Holds the settings, the tuned constants and the errors that every layer uses."""
