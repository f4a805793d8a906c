"""Compares a gradient with central differences."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsleep._base.config import whole_number
from jaxsleep._state.arguments import check_concrete
from jaxsleep._state.bodies import WRITABLE
from jaxsleep._state.state import State

_STEP_RATIO = 3  # from one trial step to the next
_WIDTHS = 0.2, 0.1  # of the wide differences, as fractions of the entry to either side
_SHOWN = 16  # rows of a printed report
_WRITABLE = (*(f".bodies.{name}" for name in WRITABLE), ".gravity", ".dt", ".user")

_AGREES, _DIFFERS, _ROUGH, _JUMPS, _NOT_FINITE = "agrees", "differs", "not smooth", "jumps", "not finite"
_ADVICE = {
    _DIFFERS: "The differences are steady, so look for a stop_gradient, a kink, or a value at the end of its range.",
    _ROUGH: "The differences change with the step: a contact begins or ends here, the motion is chaotic, or float32 "
    "is too coarse. Try a nearby point, a shorter run, or jax_enable_x64.",
    _JUMPS: "The slope is right between small jumps of the value, but the trend over several of them differs. Look for "
    "an event that moves from one step to the next, and try a shorter dt.",
    _NOT_FINITE: "Call check() on the final state, and look for a norm or a division at zero in the loss.",
}


class Entry(NamedTuple):
    """Holds the comparison for one entry of an argument."""

    name: str
    gradient: float
    difference: float
    verdict: str


@dataclasses.dataclass(frozen=True, repr=False)
class GradientReport:
    """Holds the result of `check_grad`. Print it, or test `ok`."""

    value: float
    entries: tuple[Entry, ...]
    size: int  # how many entries the arguments have, checked or not

    @property
    def ok(self) -> bool:
        return all(entry.verdict == _AGREES for entry in self.entries)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        wrong = [entry for entry in self.entries if entry.verdict != _AGREES]
        rows = (wrong + [entry for entry in self.entries if entry.verdict == _AGREES])[:_SHOWN]
        width = max(len(row.name) for row in rows)
        lines = [
            f"{'ok' if self.ok else 'FAILED'}: {len(self.entries) - len(wrong)} of {len(self.entries)} checked entries "
            f"agree, of {self.size} in all. The value is {self.value:.6g}.",
            f"{'':{width}} {'jax.grad':>13} {'differences':>13}",
            *(f"{row.name:{width}} {row.gradient:13.6g} {row.difference:13.6g}  {row.verdict}" for row in rows),
        ]
        if len(self.entries) > _SHOWN:
            lines.append(f"... and {len(self.entries) - _SHOWN} more in .entries")
        lines += [advice for verdict, advice in _ADVICE.items() if any(entry.verdict == verdict for entry in wrong)]
        if not any(entry.gradient for entry in self.entries):
            lines.append("The gradient is zero. If the bodies do not touch yet, add their distance() to the loss.")
        return "\n".join(lines)


def _floats(args: tuple[Any, ...]) -> dict[int, str]:
    """Returns the name of each float leaf to check, by its index. Of a state, only the writable leaves count."""
    leaves: list[tuple[str, Any]] = []
    for path, node in jax.tree.leaves_with_path(args, is_leaf=lambda x: isinstance(x, State)):
        for inner, leaf in jax.tree.leaves_with_path(node):
            private = isinstance(node, State) and not jax.tree_util.keystr(inner).startswith(_WRITABLE)
            leaves.append((f"args{jax.tree_util.keystr((*path, *inner))}", None if private else leaf))
    return {
        i: name
        for i, (name, leaf) in enumerate(leaves)
        if isinstance(leaf, float) or (hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating))
    }


def _chosen(gradient: np.ndarray, count: int) -> list[int]:
    """Picks the entries that are not finite or largest, and as many at random, so that a wrong zero shows too."""
    order = np.argsort(-np.nan_to_num(abs(gradient), nan=np.inf), kind="stable")
    largest = (count + 1) // 2
    return sorted([*order[:largest], *np.random.default_rng(0).permutation(order[largest:])[: count - largest]])


def _differences(function: Callable[[Any], tuple[float, float]], x: Any, eps: float) -> Iterator[tuple[float, float]]:
    """Yields central differences with ever smaller steps, each with the error that rounding alone may cause."""
    size = abs(float(x))
    step = eps**0.18 * max(size, 1)
    while step > max(eps**0.6 * np.clip(size, 1e-3, 1), 8 * eps * size):
        high, low = x.dtype.type(float(x) + step), x.dtype.type(float(x) - step)
        above, below = function(high)[0], function(low)[0]
        yield (above - below) / (float(high) - float(low)), eps * max(abs(above), abs(below)) / step
        step /= _STEP_RATIO


def _judge(gradient: float, differences: Iterator[tuple[float, float]], tolerance: float) -> tuple[float, str]:
    """Returns a difference and the verdict on a gradient.

    A gradient agrees if two steps in a row confirm it. Otherwise the steadiest difference is reported.
    """
    previous, steadiest = np.nan, (np.inf, np.nan)
    for difference, rounding in differences:
        if all(error <= tolerance for error in (abs(previous - gradient), abs(difference - gradient), rounding)):
            return difference, _AGREES
        if (spread := (abs(difference - previous) + rounding) / (abs(difference) + tolerance)) < steadiest[0]:
            steadiest = spread, difference
        previous = difference
    if not np.isfinite([gradient, steadiest[1]]).all():
        return steadiest[1], _NOT_FINITE
    return steadiest[1], _DIFFERS if steadiest[0] < 0.02 else _ROUGH


def _trend(both: Callable[[Any], tuple[float, float]], x: Any, gradient: float, tolerance: float) -> float | None:
    """Returns the slope that wide differences show, if all of them contradict a gradient that is steady across them.

    Each is compared with the mean gradient by Simpson's rule, so that curvature is no error.
    """
    errors = []
    for width in _WIDTHS if x and gradient else ():
        low, high = (x.dtype.type(float(x) * (1 + side * width)) for side in (-1, 1))
        (below, first), (above, last) = both(low), both(high)
        error = (above - below) / (float(high) - float(low)) - (first + 4 * gradient + last) / 6
        if not (abs(first + last - 2 * gradient) < 0.3 * abs(gradient) and abs(error) > tolerance):
            return None
        errors.append(error)
    return gradient + errors[0] if errors and errors[0] * errors[-1] > 0 else None


def check_grad(function: Callable[..., Any], *args: Any, rtol: float = 0.02, entries: int = 12) -> GradientReport:
    """Compares `jax.grad` of a function that returns one number with central differences, in all its float arguments.

    Returns a printable report with `.ok`. The step of the differences is chosen for each entry. An entry that agrees is
    also compared with differences that are wide enough to span small jumps of the value.

    Args:
        args: Numbers, arrays or pytrees. Of a `State`, the fields that `replace` may write are checked.
        rtol: The relative error that still agrees.
        entries: The most to check of each array: its largest derivatives, and as many others at random.
    """
    if not callable(function):
        raise TypeError(f"function must be callable, got {function!r}")
    check_concrete("check_grad", args)
    if not rtol > 0:
        raise ValueError(f"rtol must be positive, got {rtol!r}")
    entries, (leaves, structure) = whole_number("entries", entries, 1), jax.tree.flatten(args)
    names = _floats(args)
    point = {i: np.asarray(jnp.asarray(leaves[i])) for i in names if np.size(leaves[i])}
    if not point:
        raise TypeError("check_grad needs a float argument to differentiate in. Write 1.0 instead of 1.")

    def scalar(moved: dict[int, Any]) -> jax.Array:
        result = function(*jax.tree.unflatten(structure, [moved.get(i, leaf) for i, leaf in enumerate(leaves)]))
        if not isinstance(result, jax.Array | np.ndarray | np.number | float) or np.shape(result):
            got = f"shape {result.shape}" if hasattr(result, "shape") else type(result).__name__
            raise TypeError(f"function must return one number, got {got}. Sum the result, or pick an entry.")
        return jnp.asarray(result)

    both: Callable[..., Any] = jax.jit(jax.value_and_grad(scalar))
    try:
        value, gradients = both(point)
    except jax.errors.ConcretizationTypeError:  # it branches on its arguments in Python, which only `grad` allows
        both = jax.value_and_grad(scalar)
        value, gradients = both(point)

    def with_entry(i: int, at: Any, x: Any) -> tuple[float, float]:
        moved = point[i].copy()
        moved[at] = x
        value, gradients = both(point | {i: moved})
        return float(value), float(np.asarray(gradients[i])[at])

    found = []
    for i, leaf in point.items():
        gradient = np.asarray(gradients[i], "float64")
        eps = max(float(jnp.finfo(x.dtype).eps) for x in (leaf, value))
        # An entry also agrees if its error is negligible beside the other entries of its array, or the value.
        floor = 0.1 * rtol * abs(gradient[np.isfinite(gradient)]).max(initial=0)
        for at in (np.unravel_index(k, leaf.shape) for k in _chosen(gradient.ravel(), entries)):
            unseen = eps**0.55 * max(abs(float(value)), 1e-30) / max(abs(float(leaf[at])), 1)
            moved, tolerance = functools.partial(with_entry, i, at), max(rtol * abs(gradient[at]), floor, unseen)
            verdict = _judge(float(gradient[at]), _differences(moved, leaf[at], eps), tolerance)
            noise = 10 * eps * abs(float(value)) / (min(_WIDTHS) * max(abs(float(leaf[at])), 1e-30))
            trend = _trend(moved, leaf[at], gradient[at], tolerance + noise) if verdict[1] == _AGREES else None
            verdict = verdict if trend is None else (float(trend), _JUMPS)
            found.append(Entry(names[i] + (str([*map(int, at)]) if at else ""), float(gradient[at]), *verdict))
    return GradientReport(float(value), tuple(found), sum(leaf.size for leaf in point.values()))
