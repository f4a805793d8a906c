"""Makes a 3D replay that needs no server to watch."""

import html
import os
from pathlib import Path
from typing import Any

import numpy as np

from jaxsleep._pipeline.frames import Frames
from jaxsleep._state.flags import Kind
from jaxsleep._state.state import State
from jaxsleep._viewer.caption import with_caption
from jaxsleep._viewer.colliders import place
from jaxsleep._viewer.colors import TINTS, collider_colors
from jaxsleep._viewer.labels import chosen_names
from jaxsleep._viewer.recording import playback_times, recording_of
from jaxsleep._viewer.viser_scene import viser_page
from jaxsleep._viewer.visuals import sites_of, with_visuals, without_own_joints


class Replay:
    """Holds the replay that `show` returns. It displays as the last value of a notebook cell."""

    def __init__(self, page: str, summary: str) -> None:
        self._page, self._summary = page, summary

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML file that plays in a browser with no network."""
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f'path must be a file name, such as "run.html", got {path!r}')
        Path(path).expanduser().write_bytes(self._page.encode())

    def __repr__(self) -> str:
        return f'<Replay of {self._summary}. Display it in a notebook, or call .save("run.html").>'

    def _repr_html_(self) -> str:
        return (
            f'<iframe title="jaxsleep replay" srcdoc="{html.escape(self._page)}" '
            'style="box-sizing: border-box; width: 100%; height: 480px; border: 1px solid #ddd"></iframe>'
        )


def show(
    state: State, frames: Frames | None = None, *, world: Any = 0, tint: str | None = None, labels: bool | None = None
) -> Replay:
    """Makes a 3D replay that displays in a notebook, and whose `.save("run.html")` writes one offline file.

    It needs the `viewer` extra, and concrete values, so call it outside `jit`.

    Args:
        state: The state before or after the rollout. The one before becomes the first frame.
        frames: The default frames of `rollout`. Without them, `state` is shown as a still.
        world: Which world of a batch to show; a tuple if the batch has several axes.
        tint: "sleep" colours bodies as awake, asleep or never sleeping, "island" by their island, and "color" by the
            `color` that they were added with. The default is "sleep", unless a model has visual meshes.
        labels: Whether named bodies carry their names. By default they do if there are at most 12.
    """
    if tint is not None and (not isinstance(tint, str) or tint not in TINTS):
        raise ValueError(f'tint must be "sleep", "island" or "color", got {tint!r}')
    if not (labels is None or isinstance(labels, bool)):
        raise TypeError(f"labels must be True, False or None, got {labels!r}")
    recording = recording_of(state, frames, world)
    placed, times = place(recording), playback_times(recording.time)
    visuals, own = state.static.visuals, None
    tint = tint or ("color" if visuals.meshes else "sleep")
    if len(visuals.rows):
        placed, own = with_visuals(recording, placed, visuals)
        recording = without_own_joints(recording, visuals)
    colors, names = collider_colors(recording, placed, tint), chosen_names(recording, placed, labels)
    if own is not None:
        keeps = (tint == "color") | (placed.kind == Kind.STATIC) | sites_of(placed, visuals)
        colors = np.where(keeps[..., None] & (own >= 0), own, colors).astype("uint8")
    page = viser_page(recording, placed, times, colors, names)
    length = f"{len(times):,} frames over {times[-1]:.3g} s" if len(times) > 1 else "one frame"
    return Replay(with_caption(page, recording, times, tint), length)
