"""Finds soft contacts, and caches them from step to step."""
