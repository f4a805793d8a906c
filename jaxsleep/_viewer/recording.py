"""Checks the arguments of the viewer's functions, and turns them into one world's frames on the host."""

from typing import Any

import jax
import numpy as np

from jaxsleep._base.config import whole_number
from jaxsleep._pipeline.frames import Frames, default_frame
from jaxsleep._state.arguments import check_concrete
from jaxsleep._state.state import State, batch_shape, check_state, has_parts

# A recording has the fields of `Frames`, as NumPy arrays whose first axis counts the frames of one world.
Recording = Any

_WHOLE = "It takes a batch whole."


def check_frames(caller: str, frames: Any) -> None:
    """Raises unless these are concrete default frames of `rollout`. The message names `caller`."""
    if not isinstance(frames, Frames):
        if isinstance(frames, tuple) and len(frames) == 2 and isinstance(frames[0], State):
            remedy = "rollout returns a pair, so write `state, frames = rollout(...)`."
        elif isinstance(frames, State):
            remedy = "Record some with `state, frames = rollout(state, steps)`."
        else:
            remedy = "Call rollout without `observe` to record them."
        raise TypeError(f"{caller} needs the default frames of rollout, got {type(frames).__name__}. {remedy}")
    check_concrete(caller, frames, _WHOLE)
    if np.ndim(frames.time) == 0:
        raise ValueError(
            f"{caller} got a single frame with no frame axis. Slice the frames with x[i : i + 1], not x[i]."
        )


def one_world(tree: Any, batch: tuple[int, ...], world: Any) -> Any:
    """Returns one world of a batch as NumPy arrays. Only that world leaves the device."""
    index = tuple(whole_number("world", i) for i in (world if isinstance(world, tuple) else (world,)))
    if index == (0,) and 0 not in batch:
        index = (0,) * len(batch)
    if len(index) != len(batch) or any(i >= count for i, count in zip(index, batch, strict=True)):
        if not batch:
            raise ValueError(f"world is {world}, but this is a single world and not a batch. Leave world out.")
        last = batch[0] - 1 if len(batch) == 1 else tuple(count - 1 for count in batch)
        first = 0 if len(batch) == 1 else (0,) * len(batch)
        raise ValueError(f"world is {world}, but the worlds of this batch go from {first} to {last}")
    return jax.tree.map(lambda x: np.asarray(x[index] if index else x), tree)


def _check_match(state: State, frames: Frames) -> None:
    remedy = "Pass the state that went into that rollout, or the one that came out."
    worlds, slots = np.shape(frames.time)[:-1], np.shape(frames.alive)[-1]
    if worlds != batch_shape(state):
        ours, theirs = (f"a batch of shape {shape}" if shape else "one world" for shape in (batch_shape(state), worlds))
        raise ValueError(f"state is {ours}, but the frames are of {theirs}. {remedy}")
    if slots != state.bodies.alive.shape[-1]:
        raise ValueError(f"state has {state.bodies.alive.shape[-1]} body slots, but the frames have {slots}. {remedy}")
    colliders, recorded = state.colliders.kind.shape[-1], np.shape(frames.shape_kind)[-1]
    if colliders != recorded:
        raise ValueError(f"state has {colliders} colliders, but the frames have {recorded}. {remedy}")
    if frames.assets != state.static.assets or has_parts(state) != (frames.parts is not None):
        raise ValueError(f"state and frames were built with different shapes, so they are of two scenes. {remedy}")
    if (frames.joints and frames.joints["shown"].shape[-1]) != (
        state.multibody and state.multibody.joints.kind.shape[-1]
    ):
        raise ValueError(f"state and frames were built with different joints, so they are of two scenes. {remedy}")
    if (0 if frames.soft is None else frames.soft["piece"].shape[-1]) != state.particles.alive.shape[-1]:
        raise ValueError(f"state and frames have different particles, so they are of two scenes. {remedy}")
    if frames.names != state.static.names:
        raise ValueError(f"the bodies of state and frames have different names, so they are of two scenes. {remedy}")


def recording_of(state: Any, frames: Any, world: Any) -> Recording:
    """Returns the frames of one world, led by `state` if the rollout started from it.

    Without frames, `state` is the only one.
    """
    if isinstance(state, Frames) or isinstance(state, tuple) and any(isinstance(x, State) for x in state):
        raise TypeError("show takes a state and then its frames, as in show(state, frames) or show(*rollout(...))")
    check_state(state)
    check_concrete("show", default_frame(state), _WHOLE)
    still = jax.tree.map(lambda x: x[None], one_world(default_frame(state), batch_shape(state), world))
    if frames is None:
        return still
    check_frames("show", frames)
    _check_match(state, frames)
    recording = one_world(frames, batch_shape(state), world)
    if len(recording.time) == 0:
        return still
    # A rollout's first frame comes after its first steps. A state from long before would open with a long pause.
    lead = recording.time[0] - still.time[0]
    if 0 < lead <= 1.5 * np.diff(recording.time).max(initial=0 if len(recording.time) > 1 else np.inf):
        still = still.replace(pair_capacity=recording.pair_capacity)
        return jax.tree.map(lambda *parts: np.concatenate(parts), still, recording)
    return recording


def playback_times(time: np.ndarray) -> np.ndarray:
    """Returns when each frame appears, in seconds from 0. Time goes on where a world's clock stopped or was reset."""
    gaps = np.diff(time.astype(float))
    forward = np.isfinite(gaps) & (gaps > 0)
    usual = np.median(gaps[forward]) if forward.any() else 1 / 30
    return np.cumsum(np.r_[0, np.where(forward, gaps, usual)])
