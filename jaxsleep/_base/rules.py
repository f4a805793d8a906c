"""Defines the validation rules for numeric arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Rule(NamedTuple):
    """Describes a valid value: its shape, and a condition that it must meet besides being finite."""

    shape: tuple[int, ...] = ()
    wants: str = "finite"  # completes "must be ..." in an error
    holds: Callable[[Any], Any] | None = None  # tests each value in an array whose trailing axes are `shape`


def _positive_definite(inertia: Any) -> Any:
    """Applies Sylvester's criterion to the six entries of a symmetric matrix."""
    xx, yy, zz, xy, xz, yz = (inertia[..., i] / (abs(inertia).sum(-1) + 1e-30) for i in range(6))
    determinant = xx * (yy * zz - yz * yz) - xy * (xy * zz - yz * xz) + xz * (xy * yz - yy * xz)
    return (xx > 0) & (xx * yy > xy * xy) & (determinant > 0)


NUMBER = Rule()
VECTOR = Rule((3,))
POSITIVE = Rule((), "positive and finite", lambda x: x > 0)
POSITIVE_VECTOR = Rule((3,), POSITIVE.wants, lambda x: (x > 0).all(-1))
NOT_NEGATIVE = Rule((), "finite and not negative", lambda x: x >= 0)
FRACTION = Rule((), "between 0 and 1", lambda x: (x >= 0) & (x <= 1))
QUATERNION = Rule((4,), "a finite quaternion (w, x, y, z) that is not zero", lambda q: (q != 0).any(-1))
INERTIA = Rule((6,), "finite and positive definite", _positive_definite)
