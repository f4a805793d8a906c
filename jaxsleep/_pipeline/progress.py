"""Updates a progress bar from inside a compiled loop."""

import functools
import importlib.util
from typing import Any

import jax
import tqdm
from jax import Array, lax

_UPDATES = 100  # at most, in one run; each one stops the loop for a call into Python

_bars: dict[int, Any] = {}  # the open bars, by their number of steps


def _update_bar(steps: int, done: Any) -> None:
    """Sets the bar rather than adding to it, so that it is right however often `vmap` repeats the call."""
    bar, done = _bars.pop(steps, None), int(done)
    if bar is not None and done < bar.n:  # its run was interrupted
        bar.close()
        bar = None
    if bar is None:
        # Without ipywidgets `tqdm.auto` would warn in a notebook.
        module = importlib.import_module("tqdm.auto") if importlib.util.find_spec("ipywidgets") else tqdm
        bar = module.tqdm(total=steps, initial=done, unit="step")
    bar.update(done - bar.n)
    if done == steps:
        bar.close()
    else:
        _bars[steps] = bar


def report_progress(steps: int, before: Array, done: Array) -> None:
    """Updates the bar if that is due, in a loop that has gone from step `before` to step `done`."""
    stride = -(-steps // _UPDATES)
    due = (done // stride > before // stride) | (done == steps)
    for axis in jax.sharding.get_abstract_mesh().manual_axes:  # under `distribute`, only the first device reports
        due &= lax.axis_index(axis) == 0
    lax.cond(due, lambda: jax.debug.callback(functools.partial(_update_bar, steps), done), lambda: None)
