"""Computes the manifolds of stale pairs, and iterates those of impacts until they are at the time of impact.

`toi` is the present estimate of that time, in seconds into the step. The first round has none, so its `at_toi` is false
and it uses the poses at the start of the step.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.constants import ADVANCES, FAR, POINTS
from jaxsleep._collision.collider_poses import SHAPE, MountedShape, PosedShape, RankedPairs, shape_pair
from jaxsleep._collision.conservative_advancement import advance
from jaxsleep._collision.manifold_cache import anchor_of
from jaxsleep._geometry.assets import Assets
from jaxsleep._geometry.kinds import SHAPE_TYPES, Kinds
from jaxsleep._geometry.manifolds.convex_clip import (
    ClippedContact,
    ContactSensitivity,
    find_clipped_contact,
    manifold_of,
)
from jaxsleep._geometry.manifolds.dispatch import Pairing, pairings
from jaxsleep._geometry.manifolds.types import Placement
from jaxsleep._geometry.support import GeometryContext, ShapePair
from jaxsleep._runtime.access import only, put, scratch, take, used
from jaxsleep._runtime.kernel import Groups, kernel
from jaxsleep._runtime.lists import Rows, when
from jaxsleep._runtime.loop import Pass, Visit
from jaxsleep._runtime.math import Scalar, Vec, any_of, best, dot, rotation_matrix, select, stacked, total, unrotate
from jaxsleep._runtime.pool import Pool
from jaxsleep._state.active import part_ends, world_of
from jaxsleep._state.bodies import Colliders
from jaxsleep._state.flags import PairFlag, bits_of, has
from jaxsleep._state.geoms import GeomFinder, are_compliant, has_compliance
from jaxsleep._state.manifold import classify, measure
from jaxsleep._state.records import Load, Manifold, Snapshot
from jaxsleep._state.state import Pairs, State, geometry_of, pair_capacity, with_pairs


def _transfer_warm_start(warm: Load, old: Vec, new: Vec, valid: Vec, reverse: Scalar) -> Load:
    """Warm starts each new point with the forces of the old points nearest to it.

    That keeps the total force, and needs no feature ids.
    """

    def nearest(point: Vec) -> Scalar:
        offsets = (other - point for other in new)
        scores = (select(ok > 0, -dot(d, d), -FAR) for d, ok in zip(offsets, valid, strict=True))
        return best((score, 0 * score + i) for i, score in enumerate(scores))[1]

    targets = [nearest(point) for point in old]
    normal = Vec(
        total(select(target == i, f, 0.0) for target, f in zip(targets, warm.normal, strict=True))
        for i in range(POINTS)
    )
    return Load(normal, select(reverse, -warm.friction, warm.friction), warm.twist)


@kernel(
    reads={
        "pair": "impact_time",
        "sides": "snapshot center_of_mass",
        "parts": " ".join(SHAPE),
        "lane": "at_toi contact sensitivity",
    },
    writes={"found": "manifold flipped"},
)
def _find_manifold(pairing: Pairing | None, kinds: Kinds, pair: Any, sides: Any, parts: Any, lane: Any) -> Groups:
    """Computes the manifold of one pairing at the estimated time of impact, in the frames of the two bodies."""
    toi = select(lane.at_toi, pair.impact_time, 0.0)
    both = [
        MountedShape(
            PosedShape.of({n: x[i] for n, x in vars(parts).items()}), Snapshot.unpack(sides.snapshot[i]), center
        )
        for i, center in enumerate(sides.center_of_mass)
    ]
    shapes = shape_pair(*(side.after(toi) for side in both))
    if pairing is None:
        local = manifold_of(
            kinds,
            shapes,
            ClippedContact.unpack(lane.contact),
            ContactSensitivity.unpack(lane.sensitivity) if hasattr(lane, "sensitivity") else None,
        )
    else:
        local = pairing(
            Placement(shapes.first.size, shapes.second.size, shapes.rotation, shapes.center, shapes.tolerance)
        )
    reference, incident = both if local.flipped is False else select(local.flipped, both[::-1], both)
    normal, one, missing = reference.to_body(local.normal), lax.full_like(toi, 1), POINTS - len(local.points)
    manifold = Manifold(
        normal=normal,
        offset=local.offset + dot(normal, reference.origin),
        points=Vec(incident.to_body(point) + incident.origin for point in local.points + local.points[:1] * missing),
        radii=local.radius if isinstance(local.radius, Vec) else Vec([one * local.radius] * POINTS),
        valid=Vec(select(ok, select(local.probe, -one, one), 0.0) for ok in local.valid + [False] * missing),
    )
    return {"found": {"manifold": manifold.pack(), "flipped": jnp.asarray(local.flipped)}}


_GENERATED = "flags flipped manifold anchor impact_time warm load"


@kernel(
    reads={
        "found": "manifold flipped",
        "pair": "flags flipped manifold impact_time warm",
        "sides": "snapshot",
        "world": "gravity dt",
        "geoms": "margins",
        "lane": "swapped at_toi first last compliant",
    },
    writes={"pair": _GENERATED},
)
def _store_manifold(found: Any, pair: Any, sides: Any, world: Any, lane: Any, geoms: Any = None) -> Groups:
    """Classifies a new manifold, carries over its warm start, and takes one step of conservative advancement."""
    toi, manifold = select(lane.at_toi, pair.impact_time, 0.0), Manifold.unpack(found.manifold)
    if geoms:  # margins thicken the shapes
        margin = lax.stop_gradient(geoms.margins[0][0] + geoms.margins[1][0])
        manifold = manifold.replace(offset=manifold.offset + select(lane.compliant, margin, 0.0))
    reference, incident = map(Snapshot.unpack, select(found.flipped, sides.snapshot[::-1], sides.snapshot))
    a, b = (side.after(toi) for side in (reference, incident))
    measured = measure(manifold, reference, incident, toi)._replace(compliant=getattr(lane, "compliant", None))
    if_missed = measured._replace(speeds=Vec(map(select, measured.hits(world), [0.0] * POINTS, measured.speeds)))
    measured = select(~lane.first & (toi == 0), if_missed, measured)
    again, time = advance(manifold, measured, a, b, world, toi, lane.first)
    again, hit = measured.if_rigid(again & ~lane.last), any_of(measured.hits(world))
    # If advancement ran out of rounds, its plane says nothing of where the two were at the start of the step.
    probe = (manifold.valid[0] < 0) | (~hit & (toi > 0))
    manifold = manifold.replace(valid=select(probe, -abs(manifold.valid), manifold.valid))
    flags = classify(measured, reference, incident, world, probe, pair.flags)
    flags = select(has(flags, PairFlag.NEAR), flags, flags & (255 - PairFlag.HIT))
    flags = select(~hit & (toi > 0), flags & (255 - PairFlag.INSIDE), flags)

    flipped = lane.swapped ^ found.flipped
    reverse = flipped != pair.flipped
    owner = rotation_matrix(select(reverse, a.orientation, b.orientation))
    shift, old = select(reverse, measured.between, 0.0), Manifold.unpack(pair.manifold)
    old_points = old.on_surface((owner @ point - shift for point in old.points), measured.normal)
    warm = _transfer_warm_start(Load.unpack(pair.warm), old_points, measured.levers, manifold.valid, reverse)
    warm = select(has(flags, PairFlag.NEAR) & has(pair.flags, PairFlag.NEAR), warm, 0.0)
    return {
        "pair": {
            "flags": flags | bits_of((again, PairFlag.STALE)),
            "flipped": flipped,
            "manifold": manifold.pack(),
            "impact_time": select(again, time, select(hit, measured.impact_time(world), 0.0)),
            "anchor": lax.stop_gradient(anchor_of(a, b)).pack(),
            "warm": warm.pack(),
            "load": warm.pack(),  # a sleeper keeps this; for the others the solver overwrites it
        }
    }


class _SearchTables(NamedTuple):
    """Holds the tables that the search for a `ClippedContact` reads."""

    colliders: Colliders
    snapshots: Array
    centers: Array
    tois: Array
    assets: Assets


def _pair_at(_: Kinds, both: list[MountedShape], toi: Scalar) -> tuple[ShapePair, Vec]:
    a, b = (side.after(toi) for side in both)
    return shape_pair(a, b), unrotate(a.orientation, b.body.spin - a.body.spin)


def _search(
    kinds: Kinds, pool: Pool, inputs: _SearchTables, pairs: Pairs, rows: Array, ends: RankedPairs
) -> dict[str, Array]:
    geometry = GeometryContext(kinds, inputs.assets)
    both = ends.mounted(inputs.colliders, inputs.snapshots, inputs.centers)
    (shapes, spin), live = geometry.run(_pair_at, both, take(inputs.tois, rows)), used(rows)
    if pairs.triangle is not None:
        triangle = take(pairs.triangle, rows)
        shapes, live = shapes._replace(first=geometry.triangle(shapes.first, triangle)), live & (triangle >= 0)
    contact, sensitivity = find_clipped_contact(geometry, shapes, live, spin, pool.mode.derivative)
    contact = select(live, contact, jax.tree.map(jnp.zeros_like, contact))
    return {"contact": stacked(contact.pack())} | ({"sensitivity": stacked(sensitivity.pack())} if sensitivity else {})


def _manifold_round(worlds: State, pool: Pool, listed: Rows, tables: Groups, **stage: Array) -> Groups:
    """Computes the stale manifolds once, in chunks of one pairing each, so that no shape pays for another."""
    (functions, table), geometry = pairings(worlds.static.geometries), geometry_of(worlds)
    kernels = tuple(_find_manifold.given(function, () if function else geometry.kinds) for function in functions)
    capacity, kinds = pair_capacity(worlds), worlds.colliders.kind
    keys: dict[str, Any] = dict.fromkeys(vars(worlds.pairs)) | worlds.pairs.pick("bodies", "colliders", "triangle")
    inputs = None
    if None in functions:
        tois = jnp.where(stage["at_toi"], tables["pair"]["impact_time"], 0)
        inputs = _SearchTables(
            worlds.colliders, worlds.bodies.snapshot, worlds.bodies.center_of_mass, tois, geometry.assets
        )

    def locate(context: Any, k: Array, _: Array) -> Visit:
        stale, bucket_ends, pairs, kinds, stage, inputs, compliant, finder = context
        rows, branch = stale.chunk(k), (k >= bucket_ends).sum(dtype="int32")
        ends = RankedPairs.of(pool, pairs, kinds, rows)
        lane = {"swapped": ends.swapped} | {name: jnp.full(pool.width, flag) for name, flag in stage.items()}
        if inputs is not None:
            sizes = {"contact": ClippedContact.size()} | (
                {"sensitivity": ContactSensitivity.size()} if pool.mode.derivative else {}
            )
            blank = {name: jnp.zeros((pool.width, size), inputs.tois.dtype) for name, size in sizes.items()}
            lane |= when(
                branch == len(kernels) - 1, lambda _: _search(geometry.kinds, pool, inputs, pairs, rows, ends), blank
            )
        index = {"pair": rows, "sides": ends.bodies, "parts": ends.parts, "world": world_of(rows, capacity)}
        if compliant is not None:
            lane["compliant"] = take(compliant, rows)
        return Visit(index | ({"geoms": finder.deciding(pool, ends.parts)} if finder else {}), lane, branch)

    def pairing(rows: Array) -> Array:
        a, b = take(kinds, part_ends(pool, worlds.pairs, rows)).astype("int32")
        stale = has(take(tables["pair"]["flags"], rows), PairFlag.STALE)
        return only(stale, take(jnp.asarray(table.reshape(-1)), a * len(SHAPE_TYPES) + b))

    stale, bucket_ends = listed.sort(pairing, len(kernels))

    compliant, margins = None, {}
    if has_compliance(worlds):
        compliant = listed.fold(
            lambda rows, table: put(table, rows, are_compliant(worlds, pool, rows)),
            scratch(worlds.pairs.flags.shape, bool),
        )
        margins = {} if worlds.geoms.margins is None else worlds.geoms.pick("margins")
    finder = GeomFinder.of(worlds) if margins else None
    context = stale, bucket_ends, Pairs(**keys), kinds, stage, inputs, compliant, finder
    step = Pass(_store_manifold, locate, context, stale.chunks, stale.limit, kernels, grain=pool.grain(2))
    sides, parts = worlds.bodies.tables(), worlds.colliders.tables()
    return pool.for_each(step, pair=tables["pair"], sides=sides, parts=parts, geoms=margins, world=vars(worlds))


def generate_manifolds(worlds: State, pool: Pool, listed: Rows) -> tuple[State, Array]:
    """Runs rounds of conservative advancement until no listed manifold is stale.

    A run that `records` also returns each pair's estimated time of impact in its last round but one, from which
    `replay_manifolds` starts.
    """
    toi_estimates = jnp.zeros_like(worlds.pairs.impact_time)
    if not pairings(worlds.static.geometries)[0]:
        return worlds, toi_estimates
    if pool.mode.derivative:
        plain = dataclasses.replace(
            pool, mode=dataclasses.replace(pool.mode, records=True, derivative=False, taped=False)
        )
        toi_estimates = generate_manifolds(lax.stop_gradient(worlds), plain, listed)[1]
        return replay_manifolds(with_pairs(worlds, impact_time=toi_estimates), pool, listed), toi_estimates

    def one_round(state: tuple[Array, Array, Groups, Array]) -> tuple[Array, Array, Groups, Array]:
        _, count, before, toi_estimates = state
        stage = {"at_toi": count > 0, "first": count == 0, "last": count == ADVANCES - 1}
        tables = _manifold_round(worlds, pool, listed, before, **stage)
        if pool.mode.records:
            again = has(tables["pair"]["flags"], PairFlag.STALE) & stage["at_toi"]
            toi_estimates = jnp.where(again, before["pair"]["impact_time"], toi_estimates)
        stale = listed.filter(lambda rows: has(take(tables["pair"]["flags"], rows), PairFlag.STALE))
        return stale.count > 0, count + 1, tables, toi_estimates

    start = listed.count > 0, jnp.int32(0), {"pair": worlds.pairs.pick(*_GENERATED.split())}, toi_estimates
    *_, tables, toi_estimates = lax.while_loop(lambda state: state[0] & (state[1] < ADVANCES), one_round, start)
    return with_pairs(worlds, **tables["pair"]), toi_estimates


def replay_manifolds(worlds: State, pool: Pool, listed: Rows) -> State:
    """Replays the last two rounds with derivatives. The first of them gives the time of impact its derivative."""
    if not pairings(worlds.static.geometries)[0]:
        return worlds

    def one_round(tables: Groups, last: Array) -> tuple[Groups, None]:
        return _manifold_round(worlds, pool, listed, tables, at_toi=jnp.bool_(True), first=~last, last=last), None

    tables = {"pair": worlds.pairs.pick(*_GENERATED.split())}
    return with_pairs(worlds, **lax.scan(one_round, tables, jnp.array([False, True]))[0]["pair"])
