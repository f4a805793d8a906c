"""Lets the contact forces that acted before an island's first impact go on until that impact, and no longer.

The substeps span the whole step, and know only the motion after the impact. A struck body would then be braked by
friction before it moves, by an amount that jumps as the impact passes from one step to the next. So with the first
impact at t of N substeps, the last step's forces act for t substeps ahead of the waves, and the substeps apply only
the share 1 − t / N of all forces. An island with joints has t = 0, since their forces are not scaled.

Collision detection finds t without those forces, so the first wave is delayed by as much as they change the gaps.
"""

from typing import Any

from jaxsleep._runtime.kernel import Groups, kernel
from jaxsleep._runtime.math import Record, Scalar, Vec, clip, norm, ratio, select, vec
from jaxsleep._solver.contact_jacobian import ContactJacobian
from jaxsleep._solver.contact_solver import ContactImpulses, NormalRows


class Lead(Record):
    """Describes the time before an island's first impact."""

    impact_time: Scalar  # substeps
    jointed: Scalar  # the number of its bodies with joints
    held_back: Scalar  # m/s; what they add to the gaps at the points that hit, summed and divided by h
    approach: Scalar  # m/s; the sum of their speeds

    @property
    def time(self) -> Scalar:
        """Returns t."""
        return select(self.jointed == 0, self.impact_time, 0.0)

    @property
    def delay(self) -> Scalar:
        return clip(ratio(self.held_back, self.approach), -0.5, 0.5)


def lead_time(island: Any) -> Scalar:
    return Lead.unpack(island.lead).time


@kernel(reads={"solver": "twist", "lane": "jointed"}, adds={"island": "lead"})
def count_jointed(solver: Any, lane: Any) -> Groups:
    zero = 0 * solver.twist[0]
    return {"island": {"lead": Lead(zero, lane.jointed.astype(zero.dtype), zero, zero).pack()}}


def _warm_start(jacobian_type: type[ContactJacobian], rows: Any) -> Vec:
    """Returns the change of both twists that a pair's warm start causes in a substep."""
    impulses, (twisting, *rolling) = ContactImpulses.unpack(rows.impulses), rows.torque
    normal = NormalRows.unpack(rows.normal_rows).resultant(impulses.normal) + vec(0.0, *rolling)
    jacobian = jacobian_type.unpack(rows.jacobian)
    return jacobian.apply_impulse("impulse", normal, impulses.friction + vec(0.0, 0.0, twisting))["twist"]


_ROWS = "jacobian normal_rows impulses torque"


@kernel(reads={"rows": _ROWS, "island": "lead"}, adds={"solver": "twist free travel"})
def lead_contact(jacobian_type: type[ContactJacobian], rows: Any, island: Any) -> Groups:
    """Applies a pair's warm start for t substeps, and takes back the travel that this causes too early."""
    time = lead_time(island)
    change = _warm_start(jacobian_type, rows) * time
    return {"solver": {"twist": change, "free": change, "travel": change * (-0.5 * time)}}


@kernel(
    reads={"rows": _ROWS, "island": "lead"},
    writes={"rows": "impulses torque earlier"},
    adds={"rows": "total", "solver": "free travel"},
)
def shorten_contact(jacobian_type: type[ContactJacobian], substeps: int, rows: Any, island: Any) -> Groups:
    """Takes the share that has acted out of a pair's warm start, after the waves."""
    # A change c per substep has caused c t (t − 1) / 2 of travel too early, and `lead_contact` took back c t² / 2.
    change, time = _warm_start(jacobian_type, rows), lead_time(island)
    share = time / substeps
    kept = {"impulses": rows.impulses * (1 - share), "torque": rows.torque * (1 - share)}
    return {
        "rows": kept | {"earlier": vec(*rows.impulses, *rows.torque) * share, "total": rows.impulses * time},
        "solver": {"free": change * share, "travel": change * (0.5 * time)},
    }


@kernel(
    reads={"solver": "twist gain", "island": "lead"},
    writes={"solver": "twist gain before led"},
    adds={"solver": "free travel"},
)
def shorten_body(substeps: int, solver: Any, island: Any) -> Groups:
    """Applies a body's forces for t substeps, and takes that share out of them. `before` keeps them whole."""
    time = lead_time(island)
    change = solver.gain * time
    twists = dict.fromkeys(("twist", "led"), solver.twist + change)
    gains = {"gain": solver.gain * (1 - time / substeps), "before": solver.gain}
    return {"solver": twists | gains | {"free": change, "travel": change * (0.5 - 0.5 * time)}}


@kernel(reads={"rows": "earlier"}, adds={"rows": "impulses torque"})
def restore_contact(rows: Any) -> Groups:
    """Makes the next step's warm start the mean of the forces before and after the impact."""
    return {"rows": {"impulses": rows.earlier[:-3], "torque": rows.earlier[-3:]}}


@kernel(reads={"solver": "twist before led", "island": "lead"}, writes={"solver": "gain"}, adds={"solver": "travel"})
def restore_body(substeps: int, solver: Any, island: Any) -> Groups:
    """Moves the change of twist in the substeps to after the impact, which is t / 2 later on average.

    A change far beyond that of the body's own forces is the rest of an impact, and would make it sink if it came later.
    """
    change, most = solver.twist - solver.led, 2 * substeps * norm(solver.before[:3])
    change = change * select(norm(change[:3]) > most, ratio(most, norm(change[:3])), 1.0)
    return {"solver": {"gain": solver.before, "travel": change * (-0.5 * lead_time(island))}}
