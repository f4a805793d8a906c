"""Moves the bodies that it is given through one step. It does not know that sleep exists."""
