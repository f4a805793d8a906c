"""Chooses the colour of each body, and the legend that explains it."""

import colorsys

import numpy as np

from jaxsleep._geometry.kinds import is_mesh
from jaxsleep._state.flags import Kind
from jaxsleep._viewer.colliders import PlacedColliders, of_bodies
from jaxsleep._viewer.recording import Recording

TINTS = ("sleep", "island", "color")


class Activity:
    """Enumerates the sleep states that the viewer tells apart, with their names and colours."""

    ABSENT, FIXED, ASLEEP, AWAKE, NEVER_SLEEPS = range(5)
    NAMES = ("absent", "fixed", "asleep", "awake", "never sleeps")
    # The last three also differ in lightness, for readers who cannot tell their hues apart.
    COLORS = ("#ffffff", "#a3aab6", "#4a86d8", "#ff9214", "#c2255c")


def _rgb(color: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(color[1:]), "uint8")


_BY_ACTIVITY = np.array([_rgb(color) for color in Activity.COLORS])
_UNCOLORED = _rgb("#d9b382")
_TERRAIN = _rgb("#757d8a")  # the usual grey of scenery is too pale for slopes to show
# Steps of the golden ratio keep successive hues far apart.
_BY_ISLAND = (255 * np.array([colorsys.hsv_to_rgb(0.618034 * i % 1, 0.72, 0.9) for i in range(89)])).astype("uint8")


def activity(frames: Recording) -> np.ndarray:
    """Returns the `Activity` of each body in each frame.

    A kinematic body is awake while it moves, and fixed otherwise.
    """
    dynamic = frames.kind == Kind.DYNAMIC
    sleepless = dynamic & ~(frames.can_sleep & frames.sleep_enabled[..., None])
    cases = {
        Activity.ABSENT: ~frames.alive,
        Activity.NEVER_SLEEPS: frames.awake & sleepless,
        Activity.AWAKE: frames.awake,
        Activity.ASLEEP: dynamic,
    }
    return np.select(list(cases.values()), [np.uint8(case) for case in cases], np.uint8(Activity.FIXED))


def count_awake(frames: Recording) -> tuple[np.ndarray, np.ndarray]:
    """Counts, for each frame, the bodies that are awake and those that could be."""
    awake, alive, kind = (np.asarray(frames[name]) for name in ("awake", "alive", "kind"))
    return awake.sum(-1), (alive & (kind != Kind.STATIC)).sum(-1)


def colors(recording: Recording, tint: str) -> np.ndarray:
    """Returns the colours of bodies as (frame, body, 3), in 8-bit sRGB. Scenery keeps its own under every tint."""
    activities = activity(recording)
    own, colored = recording.color[..., :3], recording.color[..., 3] > 0
    result = _BY_ACTIVITY[activities]
    if tint == "island":
        rank = np.searchsorted(np.unique(recording.island), recording.island)
        hue = _BY_ISLAND[rank % len(_BY_ISLAND)]
        hue = np.where(recording.awake[..., None], hue, hue // 2 + 104)
        result = np.where((recording.island >= 0)[..., None], hue, result)
    if tint == "color":
        result[recording.kind != Kind.STATIC] = _UNCOLORED
    return np.where((colored & ((activities == Activity.FIXED) | (tint == "color")))[..., None], own, result)


def collider_colors(recording: Recording, placed: PlacedColliders, tint: str) -> np.ndarray:
    """Returns the colour of each collider's body, as (frame, collider, 3). Grey meshes get a darker grey."""
    result = of_bodies(colors(recording, tint), placed.body)
    meshes = np.nonzero(is_mesh(placed.shape_kind))
    grey = (result[meshes] == _BY_ACTIVITY[Activity.FIXED]).all(-1, keepdims=True)
    result[meshes] = np.where(grey, _TERRAIN, result[meshes])
    return result


def legend(recording: Recording, tint: str) -> list[tuple[str, str | None]]:
    """Returns the entries of the legend. Each is a text and its colour, if it has one."""
    if tint != "sleep":
        return [("one hue per island, pale when asleep", None)] if tint == "island" else []
    shown = [Activity.AWAKE, Activity.ASLEEP]
    if (activity(recording) == Activity.NEVER_SLEEPS).any():
        shown.append(Activity.NEVER_SLEEPS)
    return [(Activity.NAMES[case], Activity.COLORS[case]) for case in shown]
