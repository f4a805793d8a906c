"""Selects and permutes coordinate axes without branching."""

from jaxsleep._runtime.math import Vec, select, vec


def largest_axis(scores: Vec) -> Vec:
    """Returns three flags, of which only that of the highest score is set."""
    x = (scores[0] >= scores[1]) & (scores[0] >= scores[2])
    y = ~x & (scores[1] >= scores[2])
    return vec(x, y, ~x & ~y)


def roll_to(axis: Vec, items: Vec) -> Vec:
    """Rolls three items so that the one on the flagged axis comes last. A right-handed frame stays right-handed."""
    a, b, c = items
    return select(axis[0], vec(b, c, a), select(axis[1], vec(c, a, b), items))


def roll_from(axis: Vec, items: Vec) -> Vec:
    """Inverts `roll_to`."""
    a, b, c = items
    return select(axis[0], vec(c, a, b), select(axis[1], vec(b, c, a), items))
