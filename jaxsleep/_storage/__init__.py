"""Saves states to files, and loads them."""
