"""Answers queries about a state: casts, overlaps, distances, contacts and events, and moves characters.

Geometric queries read the present poses, and wake nothing.
"""
