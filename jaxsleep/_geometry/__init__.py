"""Holds the shapes, their mass properties, and the algorithms on them: GJK, SAT, clipping, ray casts and BVHs.

Nothing here knows of the state.
"""
