"""Plots which bodies are awake over time."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsleep._pipeline.frames import Frames
from jaxsleep._state.flags import Kind
from jaxsleep._viewer.colors import Activity, activity, count_awake
from jaxsleep._viewer.optional import require
from jaxsleep._viewer.recording import Recording, check_frames, one_world

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LABELLED_ROWS = 30
_MOST_CRISP_ROWS = 200  # more rows than this share pixels, and must be blended so that none is skipped
_AWAKE = Activity.COLORS[Activity.AWAKE]
_ASLEEP = "#cfdff5"  # paler than in a replay, because it fills most of the figure
_COLORS = [_ASLEEP if case == Activity.ASLEEP else color for case, color in enumerate(Activity.COLORS)]


def _time_axis(time: np.ndarray) -> tuple[np.ndarray, str]:
    """Returns the edges of the frames on the time axis, and its label.

    The axis is in seconds if the clock runs evenly in some world at least, and in frames otherwise.
    """
    clock = time.reshape(-1, time.shape[-1]).max(0).astype(float)
    gaps = np.diff(clock)
    if len(gaps) and gaps.min() > 0.9 * gaps.max() > 0:
        return np.r_[clock[0] - gaps[0], clock] + gaps[0] / 2, "time (s)"
    return np.arange(len(clock) + 1) - 0.5, "frame"


def _draw_rows(axes: Any, image: np.ndarray, edges: np.ndarray, **style: Any) -> Any:
    if len(image) <= _MOST_LABELLED_ROWS:
        axes.hlines(np.arange(len(image) - 1) + 0.5, edges[0], edges[-1], colors="white", linewidth=1)
    interpolation = "nearest" if len(image) <= _MOST_CRISP_ROWS else "antialiased"
    extent = edges[0], edges[-1], -0.5, len(image) - 0.5
    return axes.imshow(image, aspect="auto", origin="lower", extent=extent, interpolation=interpolation, **style)


def _plot_bodies(top: Any, bottom: Any, edges: np.ndarray, recording: Recording) -> None:
    from matplotlib.colors import to_rgba_array
    from matplotlib.patches import Patch
    from matplotlib.ticker import MaxNLocator

    awake, bodies = count_awake(recording)
    top.stairs(awake, edges, fill=True, color=_AWAKE)
    top.stairs(bodies, edges, baseline=None, color="#6b7280", linewidth=0.8, linestyle="--")
    top.set(ylabel="bodies awake", ylim=(0, 1.08 * max(bodies.max(), 1)))
    top.yaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))

    shown = recording.alive & (recording.kind != Kind.STATIC)
    slots = np.flatnonzero(shown.any(0)) if shown.any() else np.arange(shown.shape[1])
    activities = activity(recording)[:, slots].T
    _draw_rows(bottom, np.round(255 * to_rgba_array(_COLORS)).astype("uint8")[activities], edges)
    rows = np.arange(len(slots))
    if len(rows) > _MOST_LABELLED_ROWS:
        rows = np.linspace(0, len(slots) - 1, 9).round().astype(int)
    # A slot that is used again holds another body, which the name is not for.
    names = {slot: name for name, slot in recording.names if not recording.generation[shown[:, slot], slot].any()}
    # Matplotlib would read a name with two dollar signs as a formula.
    bottom.set_yticks(rows, [names.get(slot, str(slot)) for slot in slots[rows]], parse_math=False, fontsize="small")
    bottom.set_ylabel("body")
    cases = [case for case in np.unique(activities)[::-1] if case != Activity.ABSENT]
    handles = [Patch(color=_COLORS[case], label=Activity.NAMES[case]) for case in cases]
    top.legend(handles=handles, loc="lower right", bbox_to_anchor=(1, 1), ncols=4, frameon=False, borderpad=0)


def _plot_worlds(top: Any, bottom: Any, edges: np.ndarray, frames: Frames) -> None:
    from matplotlib.colors import LinearSegmentedColormap
    from matplotlib.ticker import MaxNLocator

    awake, bodies = (count.reshape(-1, len(edges) - 1) for count in count_awake(frames))
    share = 100 * awake / np.maximum(bodies, 1)
    top.stairs(share.max(0), edges, fill=True, color=_AWAKE, alpha=0.3, label="busiest world")
    overall = 100 * awake.sum(0) / np.maximum(bodies.sum(0), 1)
    top.stairs(overall, edges, fill=True, color=_AWAKE, label=f"all {len(share):,} worlds")
    top.set(ylabel="awake (%)", ylim=(0, 105))
    top.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, borderpad=0)

    # The first orange comes early, so that a world with few bodies awake stands out from one that sleeps.
    stops = [(0, _ASLEEP), (0.02, "#ffe3bd"), (0.4, _AWAKE), (1, "#d9590b")]
    image = _draw_rows(bottom, share, edges, cmap=LinearSegmentedColormap.from_list("", stops), vmin=0, vmax=100)
    bottom.set_ylabel("world")
    bottom.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    bottom.figure.colorbar(image, ax=bottom, label="bodies awake (%)", pad=0.015).outline.set_visible(False)


def plot_sleep(frames: Frames, *, world: Any = None) -> "Figure":
    """Plots which bodies are awake when, from the default frames of `rollout`. It needs the `viewer` extra.

    It returns a Matplotlib figure. For one world that has a row for each body that can move, under the count of those
    awake. For a batch it has a row for each world, unless `world` picks one. It displays as the last value of a
    notebook cell; in a script, call its `savefig`, or `matplotlib.pyplot.show`.
    """
    check_frames("plot_sleep", frames)
    *batch, count = np.shape(frames.time)
    if count == 0:
        raise ValueError("there are no frames to plot. Give rollout at least one step.")
    whole_batch = bool(batch) and world is None
    if not whole_batch:
        frames = one_world(frames, tuple(batch), 0 if world is None else world)
    pyplot = require("matplotlib.pyplot", "plot_sleep")
    figure, (top, bottom) = pyplot.subplots(2, sharex=True, figsize=(8, 5), height_ratios=(1, 3), layout="constrained")
    edges, unit = _time_axis(np.asarray(frames.time))
    (_plot_worlds if whole_batch else _plot_bodies)(top, bottom, edges, frames)
    bottom.set_xlabel(unit)
    top.spines[["top", "right"]].set_visible(False)
    bottom.spines[:].set_visible(False)
    if "inline" in pyplot.get_backend():
        pyplot.close(figure)  # or a notebook would show it twice: as the cell's value, and as an open figure
    return figure
