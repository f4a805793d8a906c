"""Makes the manifolds of stale pairs. That of an impact is made again until it has the geometry of its moment."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.constants import ADVANCES, FAR, POINTS
from jaxsleep._collision.collider_poses import SHAPE, Ends, MountedShape, PosedShape, shape_pair
from jaxsleep._collision.conservative_advancement import advance
from jaxsleep._collision.manifold_cache import anchor_of
from jaxsleep._geometry.assets import Assets
from jaxsleep._geometry.kinds import SHAPE_TYPES, Kinds
from jaxsleep._geometry.manifolds.convex_clip import ClippedContact, ContactSensitivity, find_contact, manifold_of
from jaxsleep._geometry.manifolds.dispatch import Pairing, pairings
from jaxsleep._geometry.manifolds.types import Placement
from jaxsleep._geometry.support import GeometryContext, ShapePair
from jaxsleep._runtime.access import only, take, used
from jaxsleep._runtime.kernel import Groups, kernel
from jaxsleep._runtime.lists import Rows, when
from jaxsleep._runtime.loop import Pass, Visit
from jaxsleep._runtime.math import Scalar, Vec, any_of, best, dot, rotation_matrix, select, stacked, total, unrotate
from jaxsleep._runtime.pool import Pool
from jaxsleep._state.active import part_ends, world_of
from jaxsleep._state.bodies import Colliders
from jaxsleep._state.flags import PairFlag, bits_of, has
from jaxsleep._state.manifold import classify, measure
from jaxsleep._state.records import Load, Manifold, Snapshot
from jaxsleep._state.state import Pairs, State, geometry_of, pair_capacity, with_pairs


def _carry_over(warm: Load, old: Vec, new: Vec, valid: Vec, reverse: Scalar) -> Load:
    """Hands each old point's force to the nearest new point, which keeps the total and needs no names for features."""

    def nearest(point: Vec) -> Scalar:
        offsets = (other - point for other in new)
        scores = (select(ok > 0, -dot(d, d), -FAR) for d, ok in zip(offsets, valid, strict=True))
        return best((score, 0 * score + i) for i, score in enumerate(scores))[1]

    heirs = [nearest(point) for point in old]
    normal = Vec(
        total(select(heir == i, f, 0.0) for heir, f in zip(heirs, warm.normal, strict=True)) for i in range(POINTS)
    )
    return Load(normal, select(reverse, -warm.friction, warm.friction), warm.twist)


@kernel(
    reads={
        "pair": "impact_time",
        "sides": "snapshot center_of_mass",
        "parts": " ".join(SHAPE),
        "lane": "led touch give",
    },
    writes={"found": "manifold flipped"},
)
def _find_manifold(pairing: Pairing | None, kinds: Kinds, pair: Any, sides: Any, parts: Any, lane: Any) -> Groups:
    lead = select(lane.led, pair.impact_time, 0.0)
    both = [
        MountedShape(
            PosedShape.of({n: x[i] for n, x in vars(parts).items()}), Snapshot.unpack(sides.snapshot[i]), center
        )
        for i, center in enumerate(sides.center_of_mass)
    ]
    shapes = shape_pair(*(side.after(lead) for side in both))
    if pairing is None:
        patch = manifold_of(
            kinds,
            shapes,
            ClippedContact.unpack(lane.touch),
            ContactSensitivity.unpack(lane.give) if hasattr(lane, "give") else None,
        )
    else:
        patch = pairing(
            Placement(shapes.first.size, shapes.second.size, shapes.rotation, shapes.center, shapes.tolerance)
        )
    reference, incident = both if patch.flipped is False else select(patch.flipped, both[::-1], both)
    normal, one, missing = reference.to_body(patch.normal), lax.full_like(lead, 1), POINTS - len(patch.points)
    manifold = Manifold(
        normal=normal,
        offset=patch.offset + dot(normal, reference.origin),
        points=Vec(incident.to_body(point) + incident.origin for point in patch.points + patch.points[:1] * missing),
        radii=patch.radius if isinstance(patch.radius, Vec) else Vec([one * patch.radius] * POINTS),
        valid=Vec(select(ok, select(patch.probe, -one, one), 0.0) for ok in patch.valid + [False] * missing),
    )
    return {"found": {"manifold": manifold.pack(), "flipped": jnp.asarray(patch.flipped)}}


_GENERATED = "flags flipped manifold anchor impact_time warm load"


@kernel(
    reads={
        "found": "manifold flipped",
        "pair": "flags flipped manifold impact_time warm",
        "sides": "snapshot",
        "world": "gravity dt",
        "lane": "swapped led first last",
    },
    writes={"pair": _GENERATED},
)
def _generate(found: Any, pair: Any, sides: Any, world: Any, lane: Any) -> Groups:
    lead, manifold = select(lane.led, pair.impact_time, 0.0), Manifold.unpack(found.manifold)
    reference, incident = map(Snapshot.unpack, select(found.flipped, sides.snapshot[::-1], sides.snapshot))
    a, b = (side.after(lead) for side in (reference, incident))
    measured = measure(manifold, reference, incident, lead)
    if_missed = measured._replace(speeds=Vec(map(select, measured.hits(world), [0.0] * POINTS, measured.speeds)))
    measured = select(~lane.first & (lead == 0), if_missed, measured)
    again, time = advance(manifold, measured, a, b, world, lead, lane.first)
    again, hit = again & ~lane.last, any_of(measured.hits(world))
    # A search that ran out of rounds has a plane that says nothing of where the two were at the start of the step.
    probe = (manifold.valid[0] < 0) | (~hit & (lead > 0))
    manifold = manifold.replace(valid=select(probe, -abs(manifold.valid), manifold.valid))
    flags = classify(measured, reference, incident, world, probe, pair.flags)
    flags = select(has(flags, PairFlag.NEAR), flags, flags & (255 - PairFlag.HIT))
    flags = select(~hit & (lead > 0), flags & (255 - PairFlag.INSIDE), flags)

    flipped = lane.swapped ^ found.flipped
    reverse = flipped != pair.flipped
    owner = rotation_matrix(select(reverse, a.orientation, b.orientation))
    shift, old = select(reverse, measured.between, 0.0), Manifold.unpack(pair.manifold)
    old_points = old.on_surface((owner @ point - shift for point in old.points), measured.normal)
    warm = _carry_over(Load.unpack(pair.warm), old_points, measured.levers, manifold.valid, reverse)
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


class _Poses(NamedTuple):
    """What the search for a `ClippedContact` reads."""

    colliders: Colliders
    snapshots: Array
    centers: Array
    leads: Array
    assets: Assets


def _placed(_: Kinds, both: list[MountedShape], lead: Scalar) -> tuple[ShapePair, Vec]:
    a, b = (side.after(lead) for side in both)
    return shape_pair(a, b), unrotate(a.orientation, b.body.spin - a.body.spin)


def _search(kinds: Kinds, pool: Pool, poses: _Poses, pairs: Pairs, rows: Array, ends: Ends) -> dict[str, Array]:
    geometry = GeometryContext(kinds, poses.assets)
    both = ends.mounted(poses.colliders, poses.snapshots, poses.centers)
    (shapes, spin), live = geometry.run(_placed, both, take(poses.leads, rows)), used(rows)
    if pairs.triangle is not None:
        triangle = take(pairs.triangle, rows)
        shapes, live = shapes._replace(first=geometry.triangle(shapes.first, triangle)), live & (triangle >= 0)
    touch, give = find_contact(geometry, shapes, live, spin, pool.mode.derivative)
    touch = select(live, touch, jax.tree.map(jnp.zeros_like, touch))
    return {"touch": stacked(touch.pack())} | ({"give": stacked(give.pack())} if give else {})


def _advance(worlds: State, pool: Pool, listed: Rows, tables: Groups, **stage: Array) -> tuple[Groups, Array]:
    """Makes the manifolds that are stale, in chunks of one pairing each, so that no shape pays for another."""
    (functions, table), geometry = pairings(worlds.static.geometries), geometry_of(worlds)
    kernels = tuple(_find_manifold.given(function, () if function else geometry.kinds) for function in functions)
    capacity, kinds = pair_capacity(worlds), worlds.colliders.kind
    keys: dict[str, Any] = dict.fromkeys(vars(worlds.pairs)) | worlds.pairs.pick("bodies", "colliders", "triangle")
    poses = None
    if None in functions:
        leads = jnp.where(stage["led"], tables["pair"]["impact_time"], 0)
        poses = _Poses(worlds.colliders, worlds.bodies.snapshot, worlds.bodies.center_of_mass, leads, geometry.assets)

    def locate(context: Any, k: Array, _: Array) -> Visit:
        stale, bucket_ends, pairs, kinds, stage, poses = context
        rows, branch = stale.chunk(k), (k >= bucket_ends).sum(dtype="int32")
        ends = Ends.of(pool, pairs, kinds, rows)
        lane = {"swapped": ends.swapped} | {name: jnp.full(pool.width, flag) for name, flag in stage.items()}
        if poses is not None:
            sizes = {"touch": ClippedContact.size()} | (
                {"give": ContactSensitivity.size()} if pool.mode.derivative else {}
            )
            blank = {name: jnp.zeros((pool.width, size), poses.leads.dtype) for name, size in sizes.items()}
            lane |= when(
                branch == len(kernels) - 1, lambda _: _search(geometry.kinds, pool, poses, pairs, rows, ends), blank
            )
        index = {"pair": rows, "sides": ends.bodies, "parts": ends.parts, "world": world_of(rows, capacity)}
        return Visit(index, lane, branch)

    def pairing(rows: Array) -> Array:
        a, b = take(kinds, part_ends(pool, worlds.pairs, rows)).astype("int32")
        stale = has(take(tables["pair"]["flags"], rows), PairFlag.STALE)
        return only(stale, take(jnp.asarray(table.reshape(-1)), a * len(SHAPE_TYPES) + b))

    stale, bucket_ends = listed.sort(pairing, len(kernels))
    context = stale, bucket_ends, Pairs(**keys), kinds, stage, poses
    step = Pass(_generate, locate, context, stale.chunks, stale.limit, kernels, grain=pool.grain(2))
    sides, parts = worlds.bodies.tables(), worlds.colliders.tables()
    return pool.for_each(step, pair=tables["pair"], sides=sides, parts=parts, world=vars(worlds)), stale.count > 0


def generate_manifolds(worlds: State, pool: Pool, listed: Rows) -> tuple[State, Array]:
    """A dense run also returns the moment of each pair's last round but one, from which `generate_again` starts."""
    moments = jnp.zeros_like(worlds.pairs.impact_time)
    if not pairings(worlds.static.geometries)[0]:
        return worlds, moments
    if pool.mode.derivative:
        plain = dataclasses.replace(pool, mode=dataclasses.replace(pool.mode, derivative=False, taped=False))
        moments = generate_manifolds(lax.stop_gradient(worlds), plain, listed)[1]
        return generate_again(with_pairs(worlds, impact_time=moments), pool, listed), moments

    def one_round(state: tuple[Array, Array, Groups, Array]) -> tuple[Array, Array, Groups, Array]:
        _, count, before, moments = state
        stage = {"led": count > 0, "first": count == 0, "last": count == ADVANCES - 1}
        tables, any_stale = _advance(worlds, pool, listed, before, **stage)
        if pool.mode.dense:
            again = has(tables["pair"]["flags"], PairFlag.STALE) & stage["led"]
            moments = jnp.where(again, before["pair"]["impact_time"], moments)
        return any_stale, count + 1, tables, moments

    start = listed.count > 0, jnp.int32(0), {"pair": worlds.pairs.pick(*_GENERATED.split())}, moments
    *_, tables, moments = lax.while_loop(lambda state: state[0] & (state[1] < ADVANCES), one_round, start)
    return with_pairs(worlds, **tables["pair"]), moments


def generate_again(worlds: State, pool: Pool, listed: Rows) -> State:
    """The last two rounds, with derivatives. The first of them gives the time of an impact its own."""
    if not pairings(worlds.static.geometries)[0]:
        return worlds

    def one_round(tables: Groups, last: Array) -> tuple[Groups, None]:
        return _advance(worlds, pool, listed, tables, led=jnp.bool_(True), first=~last, last=last)[0], None

    tables = {"pair": worlds.pairs.pick(*_GENERATED.split())}
    return with_pairs(worlds, **lax.scan(one_round, tables, jnp.array([False, True]))[0]["pair"])
