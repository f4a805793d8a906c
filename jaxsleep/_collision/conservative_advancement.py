"""Chooses by conservative advancement the next time within a step at which a pair's manifold is computed.

A manifold extrapolates its points linearly. That predicts the time of impact only roughly, and only within a small
rotation, so the manifold is computed again at each better estimate, `toi`. After a near miss it is computed once more
for the start of the step, without an impact.
"""

from typing import Any

from jaxsleep._base.constants import FAR, FEATURE_MARGIN, TURN_MOST
from jaxsleep._runtime.math import Scalar, any_of, dot, least, maximum, minimum, norm, ratio, root, select
from jaxsleep._state.manifold import WorldManifold, touch_margin, turning_rate
from jaxsleep._state.records import Manifold, Snapshot


def _safe_time(
    manifold: Manifold, measured: WorldManifold, a: Snapshot, b: Snapshot, gap: Scalar, left: Scalar
) -> Scalar:
    """Returns a lower bound on the time until impact, however the two bodies rotate in the time that is `left`."""
    extents = manifold.offset, dot(measured.normal, measured.between) - manifold.offset - gap
    for side, extent in zip((a, b), extents, strict=True):
        gap = gap - minimum(norm(side.spin) * left * side.radius, maximum(side.radius - extent, 0.0))
    closing = dot(measured.normal, a.velocity - b.velocity) + 2 * abs(measured.acceleration) * left
    return select(gap > 0, select(closing * left > gap, ratio(gap, closing), FAR), 0.0)


def advance(
    manifold: Manifold, measured: WorldManifold, a: Snapshot, b: Snapshot, world: Any, toi: Scalar, first: Scalar
) -> tuple[Scalar, Scalar]:
    """Returns whether to compute the manifold again, and for which time. It is now for `toi` seconds into the step."""
    hit, impact_time = any_of(measured.hits(world)), maximum(measured.impact_time(world), 0.0)
    rate = turning_rate(a, b)
    width, left, wait = minimum(a.width, b.width), world.dt - toi, impact_time - toi
    safe = _safe_time(manifold, measured, a, b, least(measured.gaps_at(toi)), left)
    turn = wait * rate / TURN_MOST
    stride = select(hit, ratio(wait, root(1 + turn * turn)), ratio(TURN_MOST, rate))
    time = maximum(toi + select((stride > 0) & (safe > stride), safe, stride), 1e-6 * world.dt)

    speed = norm(b.velocity - a.velocity) + rate * minimum(a.radius, b.radius)
    converged = ~first & (manifold.valid[0] > 0) & (abs(wait) * speed < 2 * FEATURE_MARGIN * width)
    slow = measured.impact_speed(world)
    # A wheel or a top stays in contact, however fast it spins.
    rolls = (toi == 0) & any_of(
        (gap < touch_margin(width)) & (abs(x) < slow) for gap, x in zip(measured.gaps, measured.speeds, strict=True)
    )
    searches = ~rolls & (first | (toi > 0)) & (rate * left > TURN_MOST) & (time < world.dt)
    again = select(hit, ~converged & ((impact_time > 0) | (toi > 0)), searches | (toi > 0))
    return again, select((hit | searches) & (time < world.dt), time, 0.0)
