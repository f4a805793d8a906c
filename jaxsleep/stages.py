"""The four stages of a step, each from state to state. In the order of `__all__` they do what `step` does.

Anything may be read between them. An edit before `solve` acts on velocities and forces in the same step, and on
contacts from the next.
"""

from jaxsleep._pipeline.stages import collide, solve, update_islands, update_sleep

__all__ = ["collide", "update_islands", "solve", "update_sleep"]
