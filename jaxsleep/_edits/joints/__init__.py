"""Reads, changes and removes joints between steps."""
