"""Loops whose cost follows the number of rows in use, over all worlds at once. Nothing here knows of physics."""
