"""Explains status bits."""

from typing import Any

import numpy as np

from jaxsleep._base.status import SimulationError, Status
from jaxsleep._pipeline.frames import Frames, default_frame
from jaxsleep._state.arguments import check_concrete
from jaxsleep._state.devices import gathered
from jaxsleep._state.state import State


def _explain(frames: Frames, at: tuple[int, ...], bit: Status) -> str:
    step, slot = (int(np.asarray(x)[at][list(Status).index(bit)]) for x in (frames.faults.step, frames.faults.body))
    body = next((f"body {name!r} (slot {slot})" for name, named in frames.names if named == slot), f"body {slot}")
    needed = frames.pair_capacity + int(np.asarray(frames.pairs_lost)[at])
    soft = frames.soft is not None and slot >= 0 and np.asarray(gathered(frames.soft["number"]))[at][slot] >= 0
    what, remedy = {
        Status.CONTACT_OVERFLOW: (
            f"ran out of contact slots at step {step} (needs {needed}, has {frames.pair_capacity}).",
            f"Build with Capacity(contacts={needed}) or more, or call resize() on a state from before that step.",
        ),
        Status.BODY_OVERFLOW: (
            f"had no free slot for a spawned body, or no spare collider for a part, at step {step}.",
            "Build with more Capacity(spare_bodies=..., spare_colliders=...), call resize(), or remove() a body first.",
        )
        if not soft
        else (
            f"had no spare particle to tear {body} with at step {step}, so it stretched instead.",
            "Build with more Capacity(spare_particles=...), or call resize().",
        ),
        Status.NON_FINITE: (
            f"met NaN or infinity in {body} at step {step}, and froze its island.",
            "Check what was written to it, and reset the world with where().",
        ),
        Status.INVALID_HANDLE: (
            f"skipped an edit of {body if slot >= 0 else 'a joint or a body'} at step {step}, "
            "because it does not exist.",
            "Test handles with is_valid(), or pass index -1 for no body.",
        ),
        Status.INVALID_VALUE: (
            f"got a value that is out of range for {body if slot >= 0 else 'dt, a model or a spawned body'} "
            f"at step {step}.",
            "A soft body takes no torque, and is moved with set_soft_body. If it is too stiff for its mass and its "
            "smallest elements, lower its stiffness or dt."
            if soft
            else "Masses, sizes and dt must be positive, friction and damping not negative, and restitution at most 1. "
            "A joint takes only the keywords of its kind, and an articulation moves only through its joints.",
        ),
    }[bit]
    return f"{what}\n{remedy}"


def check(state: Any) -> None:
    """Raises `SimulationError` if a status bit is set in a state, a batch, or the default frames of a `rollout`.

    The message names the world, the step, the body and the remedy. It needs values, so call it outside `jit`.
    """
    if not isinstance(state, State | Frames):
        raise TypeError(f"check takes a State or the default frames of rollout, got {type(state).__name__}")
    check_concrete("check", state.status, "Inside, read state.status.")
    frames = default_frame(state) if isinstance(state, State) else state
    status = np.asarray(gathered(frames.status))
    if not status.any():
        return
    frames = frames.replace(faults=gathered(frames.faults), pairs_lost=gathered(frames.pairs_lost))
    timed = isinstance(state, Frames) and status.ndim > 0
    faulty = np.argwhere(status.any(-1) if timed else status != 0)
    world = tuple(faulty[0].tolist())
    at = (*world, int(np.flatnonzero(status[world])[-1])) if timed else world
    subject = "the world" if not world else f"world {world[0] if len(world) == 1 else world}"
    lines = [f"{subject} {_explain(frames, at, bit)}" for bit in Status if status[at] & bit]
    raise SimulationError(
        "\n".join(lines + [f"In all, {len(faulty)} worlds have a fault; see state.status."] * (len(faulty) > 1))
    )
