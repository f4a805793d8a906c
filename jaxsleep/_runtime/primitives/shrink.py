"""Lets a named size of a native program depend on the data. XLA's program has only static sizes, and keeps them."""

from collections.abc import Callable
from typing import Any, TypeVar

from jax import Array

from jaxsleep._runtime.lists import when
from jaxsleep._runtime.primitives.make import make_primitive

T = TypeVar("T")

_shrink = make_primitive("shrink", lambda value, size: [value], lambda value, size: [value])


def with_shrunk_size(size: Any, value: Array, body: Callable[[T], T], carry: T) -> T:
    """Applies `body`, in which the named `size` is only `value`, or 1 if that is more. No other array may have it."""
    if isinstance(size, int):
        return body(carry)
    # A branch is a function of its own, which reads its sizes when it is called.
    return when(_shrink.bind(value, size=str(size))[0] >= 0, body, carry)
