"""Defines and validates the settings that a user passes to `Scene`."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import struct


class Sleep(struct.PyTreeNode, kw_only=True):
    """Sets when an island sleeps: once it is at equilibrium and all its bodies have been quiet for `time` seconds.

    Quiet means `speed + spin * radius < linear` (m/s) and `spin < angular` (rad/s). `angular=inf` leaves one threshold.
    """

    enabled: Any = True
    linear: Any = 0.05
    angular: Any = 0.15
    time: Any = 0.5


def check_sleep(sleep: Sleep) -> None:
    """Validates the sleep settings. The constructor cannot, because JAX also calls it with placeholder leaves."""
    if not isinstance(sleep, Sleep):
        raise TypeError(f"sleep must be a Sleep, such as Sleep(enabled=False), got {sleep!r}")
    for name in ("enabled", "linear", "angular", "time"):
        value = getattr(sleep, name)
        if isinstance(value, jax.core.Tracer):
            continue
        if np.asarray(value).dtype.kind not in ("b" if name == "enabled" else "fiu"):
            raise TypeError(
                f"Sleep.{name} must be {'True or False' if name == 'enabled' else 'a number'}, got {value!r}"
            )
        if not np.all(np.asarray(value) >= 0):
            raise ValueError(f"Sleep.{name} must be zero or more, got {value!r}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hooks:
    """Holds pure JAX functions that are called in every step on each nearby pair with an awake body.

    `filter_pair(pair, user)` returns whether the two may collide. `modify_contact(contact, user)` returns the contact,
    changed with `replace`. `user` is `state.user`, from which they must take any traced numbers.
    """

    filter_pair: Callable[[Any, Any], Any] | None = None
    modify_contact: Callable[[Any, Any], Any] | None = None

    def __post_init__(self) -> None:
        for name, function in vars(self).items():
            if not (function is None or callable(function)):
                raise TypeError(f"Hooks.{name} must be a function, got {function!r}")

    @property
    def names(self) -> list[str]:
        return [name for name, function in vars(self).items() if function is not None]


def read_hooks(hooks: Hooks | None) -> Hooks:
    """Validates a `hooks` argument, and returns empty `Hooks` for `None`."""
    if not isinstance(hooks, Hooks | None):
        raise TypeError(f"hooks must be a Hooks, such as Hooks(filter_pair=...), got {hooks!r}")
    return hooks or Hooks()


def whole_number(name: str, value: Any, least: int = 0) -> int:
    """Returns `value` as a static integer of at least `least`, or raises an error that names the argument."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} sets a size, so it cannot be traced. Pass a Python integer, or make it static in jit.")
    if isinstance(value, np.ndarray | jax.Array) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Capacity:
    """Reserves room for each world to grow.

    `spare_bodies` are free slots for `spawn`, each with colliders for the largest compound shape that can move.
    `spare_colliders` are further colliders. `contacts` counts pairs of colliders whose AABBs overlap; `None` picks a
    size that ordinary scenes never exceed. `spare_particles` are used up by tears; `None` gives one for every two
    vertices that may tear.
    """

    spare_bodies: int = 0
    spare_colliders: int = 0
    spare_particles: int | None = None
    contacts: int | None = None

    def __post_init__(self) -> None:
        for name, least in (("spare_bodies", 0), ("spare_colliders", 0), ("spare_particles", 0), ("contacts", 1)):
            if getattr(self, name) is not None or name in ("spare_bodies", "spare_colliders"):
                object.__setattr__(self, name, whole_number(f"Capacity.{name}", getattr(self, name), least))
