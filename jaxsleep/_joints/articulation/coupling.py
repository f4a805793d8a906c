"""Couples articulations to the solver's other constraints, which see a *held* link as a body with a 6 × 6 inverse mass.

They add up their impulses on it. After each sweep the articulation takes those in, and gives its links new twists.
"""

from typing import Any

from jaxsleep._base.constants import LEAST_RESPONSE
from jaxsleep._joints.articulation.records import LinkState
from jaxsleep._runtime.kernel import Groups, Kernel, kernel
from jaxsleep._runtime.math import maximum, reciprocal, select, total, vec
from jaxsleep._solver.impact_solver import Wave
from jaxsleep._solver.spatial import LinkInertia, SpatialMatrix, moved_twist, moved_wrench
from jaxsleep._state.records import Snapshot


@kernel(reads={"node": "lever inertia", "dof": "response", "sides": "snapshot"}, writes={"solver": "response"})
def give_response(fraction: float, node: Any, dof: Any, sides: Any) -> Groups:
    """Adds some slack, since a contact along a direction in which a link cannot move would push without bound."""
    own = SpatialMatrix.unpack(dof.response).moved_response(node.lever)
    square = Snapshot.unpack(sides.snapshot).radius ** 2
    size = total(own.linear[:3]) + square * total(own.angular[:3])
    free = reciprocal(LinkInertia.unpack(node.inertia).mass)
    slack = fraction * select(size > 0, maximum(size, LEAST_RESPONSE * free), free)
    linear = vec(*own.linear[:3] + slack, *own.linear[3:])
    angular = vec(*own.angular[:3] + slack * reciprocal(square), *own.angular[3:])
    return {"solver": {"response": SpatialMatrix(linear, angular, own.coupling).pack()}}


@kernel(reads={"node": "state"}, writes={"solver": "curving"})
def give_curving(node: Any) -> Groups:
    """Tells compliant equalities the acceleration that a link has at constant speeds of its joints."""
    return {"solver": {"curving": LinkState.unpack(node.state).acceleration}}


@kernel(reads={"node": "twist lever", "dof": "jump"}, writes={"solver": "twist", "node": "given"})
def give_twist(node: Any, dof: Any) -> Groups:
    twist = node.twist + moved_twist(dof.jump, node.lever)
    return {"solver": {"twist": twist}, "node": {"given": twist}}


def _take_impulse(table: str, fresh: bool, final: bool, node: Any, solver: Any, lane: Any) -> Groups:
    impulse = select(lane.held, getattr(solver, table), 0.0)
    new = {"taken": impulse} | ({"twist": node.given} if fresh else {})
    if final:
        new["received"] = impulse if table == "impulse" else impulse - node.taken
    return {"dof": {"load": moved_wrench(impulse if fresh else impulse - node.taken, node.lever)}, "node": new}


def take_impulse(table: str, *, fresh: bool = False, final: bool = False) -> Kernel:
    """Makes the pass that adds to a DOF's load what one of the solver's tables has gained.

    A `fresh` one begins a substep, and adds all of it. A `final` one also notes what the link has received.
    """
    reads = {"node": "lever taken" + " given" * fresh, "solver": table, "lane": "held"}
    writes, adds = {"node": "taken" + " twist" * fresh}, {"dof": "load", "node": "received" * final}
    return kernel(reads=reads, writes=writes, adds=adds)(_take_impulse).given(table, fresh, final)


@kernel(reads={"island": "wave", "lane": "struck"}, writes={"system": "waits"})
def note_wave(island: Any, lane: Any) -> Groups:
    weight = Wave.unpack(island.wave).weight
    return {"system": {"waits": (~lane.struck | (weight <= 0)).astype(weight.dtype)}}


@kernel(
    reads={"dof": "before speed", "island": "wave", "lane": "struck"}, writes={"dof": "before"}, adds={"dof": "travel"}
)
def rewind_axis(dof: Any, island: Any, lane: Any) -> Groups:
    """Takes back the travel that an impact wave causes before its moment."""
    time = select(lane.struck, Wave.unpack(island.wave).time, 0.0)
    return {"dof": {"before": dof.speed, "travel": (dof.before - dof.speed) * time}}
