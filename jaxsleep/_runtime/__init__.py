"""Provides loops over all worlds at once, whose cost follows the number of rows in use. It knows no physics."""
