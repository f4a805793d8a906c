"""Runs the mid phase for pairs that have a piece: culls by the AABBs of clusters, and then by those of their facets."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsleep._base.constants import FAR, SOFT_TOUCH
from jaxsleep._collision.dynamic_bvh import leaf_boxes, overlap
from jaxsleep._geometry.bvh import EMPTY, rows_of
from jaxsleep._geometry.kinds import is_mesh, is_plane
from jaxsleep._runtime.access import integer, only, put, take, used
from jaxsleep._runtime.lanes import fused
from jaxsleep._runtime.lists import Rows, arange, ceil_divide, count_up
from jaxsleep._runtime.math import Scalar, Vec, best, columns, dot, least, most, norm, select, stacked, unstacked
from jaxsleep._runtime.pool import Pool
from jaxsleep._soft.collision.contact_cache import COLUMNS, SoftCandidate, Tables, insert_contacts
from jaxsleep._soft.collision.narrow_phase import closest_to_facet, closest_to_shape
from jaxsleep._soft.collision.refresh import FacetPoints, Lookahead, prune_contacts, refresh_contacts
from jaxsleep._soft.indexing import IndexMap, contacts_of
from jaxsleep._state.active import has_end_in, holds, owners, pair_ends, part_ends, world_of
from jaxsleep._state.flags import IDLE, PairFlag, has
from jaxsleep._state.soft import FACET_CONTACTS, SoftContactFlag, SoftContactPoint
from jaxsleep._state.state import State, pair_capacity, with_pairs, with_soft


class _PieceTask(NamedTuple):
    """Names a piece and a collider to test it against, which is its own for self-collision."""

    piece: Array
    collider: Array
    pair: Array


def _each(
    width: int, mask: Array, parents: Any, children: Array, then: Callable[..., Tables], tables: Tables
) -> Tables:
    """Calls `then(parent, child, tables)` on chunks of the (lane, child) entries in the mask."""

    def visit(items: Array, tables: Tables) -> Tables:
        lane = lax.div(items, np.int32(mask.shape[1]))
        return then(rows_of(parents, lane), only(used(items), take(children.ravel(), items)), tables)

    return Rows.of((mask & used(children)).ravel(), width).fold(visit, tables)


def _box(points: FacetPoints, lookahead: Lookahead) -> Vec:
    """Returns a facet's AABB, enlarged by its radius and speculative margin, as the lower and negated upper corners."""
    extra = points.radius + lookahead.margin(points.radius, most(map(norm, points.velocity)))
    return Vec(least(x) - extra for side in (points.position, -points.position) for x in side.T)


def _lowest(cached: dict[str, Vec], other: Scalar) -> tuple[Scalar, Scalar]:
    """Returns the least gap to a collider among these cached contacts, and the index of the contact that has it."""
    usable = (
        has(f, SoftContactFlag.USED) & ~has(f, SoftContactFlag.STALE) & (o == other)
        for f, o in zip(cached["flags"], cached["other"], strict=True)
    )
    gaps = [select(ok, -gap, -FAR) for ok, gap in zip(usable, cached["gap"], strict=True)]
    score, place = best((gap, 0 * other + i) for i, gap in enumerate(gaps))
    return -score, place


class _FacetSearch(NamedTuple):
    """Descends from pieces through clusters to facets, and caches the contacts that the narrow phase finds."""

    index_map: IndexMap
    boxes: Array  # (cluster, 6)

    def facet_boxes(self, corners: Array) -> Array:
        lookahead = Lookahead.of(self.index_map, self.index_map.piece_of(corners[0]))
        boxes = stacked(fused(_box, FacetPoints.of(self.index_map, corners), lookahead))
        return jnp.where(used(corners[0])[:, None], boxes, EMPTY)

    def local(self, rows: Array, per_world: int) -> Array:
        """Converts pooled rows to indices within their worlds, with -1 for none."""
        return jnp.where(used(rows), lax.rem(rows, integer(per_world)), -1)

    def clusters_near(self, piece: Array, box: Array, first: int, last: int) -> tuple[Array, Array]:
        """Returns which of a piece's clusters from `first` to `last` overlap an AABB, and their rows."""
        soft, count = self.index_map.soft_of_pieces(piece), self.index_map.worlds.soft.materials.clusters.shape[1]
        clusters = only(used(soft)[:, None], soft[:, None] * count + (first + arange(last - first))[None])
        return overlap(take(self.boxes, clusters), box[:, None]), clusters

    def vertex_gap(self, tables: Tables, corners: Array, collider: Array) -> tuple[Array, Array]:
        """Returns the least gap of each face's vertices to a collider, and the contact that has it."""
        rows = jnp.moveaxis(contacts_of(self.index_map.vertex_facets(corners)), 0, 1).reshape(len(collider), -1)
        cached = {name: unstacked(take(tables[name], rows)) for name in ("flags", "other", "gap")}
        gap, place = fused(_lowest, cached, self.local(collider, self.index_map.pool.parts))
        return jnp.where(corners[0] != corners[1], gap, FAR), take(
            rows.ravel(), arange(len(rows)) * rows.shape[1] + place
        )

    def may_be_deeper(self, tables: Tables, corners: Array, collider: Array) -> Array:
        """Culls a face that stays above the contact plane of its lowest vertex on a convex shape."""
        worlds, (vertex_gap, row) = self.index_map.worlds, self.vertex_gap(tables, corners, collider)
        normal, kind = (
            SoftContactPoint.unpack(unstacked(take(tables["spot"], row))).normal,
            take(worlds.colliders.kind, collider),
        )
        lowest = columns(take(worlds.soft.particles.position, self.index_map.corners(row // FACET_CONTACTS)[0]))
        points = FacetPoints.of(self.index_map, corners)
        dips = least(dot(normal, x - lowest) for x in points.position) < -SOFT_TOUCH * points.radius
        return ~is_plane(kind) & (dips | (vertex_gap >= FAR) | is_mesh(kind))

    def record(self, task: _PieceTask, facets: Array, others: Array | None, tables: Tables) -> Tables:
        """Runs the narrow phase on facets, against the task's collider or against `others`, and caches the results."""
        index_map, corners = self.index_map, self.index_map.corners(facets)
        if others is None:
            closest, facet = closest_to_shape(index_map, corners, task.collider), jnp.full_like(facets, -1)
        else:
            closest = closest_to_facet(index_map, corners, index_map.corners(others))
            facet = self.local(others, index_map.per_world(index_map.worlds.soft.facets.cell))
        names = (
            self.local(task.collider, index_map.pool.parts),
            facet,
            self.local(task.pair, pair_capacity(index_map.worlds)),
        )
        is_sensor = used(task.pair) & has(take(index_map.worlds.pairs.flags, task.pair), PairFlag.SENSOR)
        inside = put(
            tables["inside"], only(used(facets) & is_sensor & closest.found & (closest.gap < 0), task.pair), True
        )
        candidate = SoftCandidate(
            closest._replace(found=closest.found & ~is_sensor),
            *names,
            self.vertex_gap(tables, corners, task.collider)[0],
        )
        return insert_contacts({name: tables[name] for name in COLUMNS}, facets, candidate) | {"inside": inside}

    def against_facets(self, task: _PieceTask, facets: Array, tables: Tables) -> Tables:
        """Tests facets against the faces of the piece that owns the task's collider."""
        index_map, rest = self.index_map, self.index_map.worlds.soft.particles.rest
        other, box = (
            owners(index_map.pool, index_map.worlds.colliders, task.collider),
            self.facet_boxes(index_map.corners(facets)),
        )

        def against_cluster(parent: Any, clusters: Array, tables: Tables) -> Tables:
            others = index_map.facets_in(clusters)
            task, facets, other, box = rows_of(parent, jnp.repeat(arange(len(others)), others.shape[1]))
            own, corners = index_map.corners(facets), index_map.corners(others.ravel())
            near = overlap(box, self.facet_boxes(corners)) & (index_map.piece_of(corners[0]) == other)
            # Facets that are neighbours at rest always overlap, and are kept apart by their cells.
            a, b = (take(rest, x) for x in (own, corners))
            radius = take(index_map.worlds.soft.materials.radius, index_map.soft_of(own[0]))
            neighbours = (jnp.maximum(a.min(0) - b.max(0), b.min(0) - a.max(0)) < 3 * radius[:, None]).all(1)
            near &= ~neighbours | (index_map.soft_of(own[0]) != index_map.soft_of(corners[0]))

            def record(parent: Any, others: Array, tables: Tables) -> Tables:
                return self.record(parent[0], only(used(others), parent[1]), others, tables)

            return _each(index_map.width, near[:, None], (task, facets), others.reshape(-1, 1), record, tables)

        near, clusters = self.clusters_near(
            only(used(facets), other), box, 0, index_map.worlds.static.soft.face_clusters
        )
        return _each(index_map.cluster_width, near, (task, facets, other, box), clusters, against_cluster, tables)

    def against_cluster(self, soft: bool, faces: Array, task: _PieceTask, clusters: Array, tables: Tables) -> Tables:
        """Tests the facets of these clusters against the task's collider, which is a piece if `soft`."""
        index_map, (worlds, pool) = self.index_map, self.index_map
        facets = index_map.facets_in(clusters)
        task, corners = (
            rows_of(task, jnp.repeat(arange(len(facets)), facets.shape[1])),
            index_map.corners(facets.ravel()),
        )
        holders = index_map.follow(worlds.soft.particles.holder, corners, worlds.bodies.mass)
        near = overlap(self.facet_boxes(corners), leaf_boxes(pool, worlds.bvh, task.collider))
        near &= (index_map.piece_of(corners[0]) == task.piece) & (
            holders != owners(pool, worlds.colliders, task.collider)[None]
        ).all(0)
        if soft:  # only one of two pieces tests its triangles against the other's
            near &= (corners[0] == corners[2]) | (task.piece <= owners(pool, worlds.colliders, task.collider))
        else:
            near = lax.cond(faces, lambda: near & self.may_be_deeper(tables, corners, task.collider), lambda: near)
        then = self.against_facets if soft else lambda task, facets, tables: self.record(task, facets, None, tables)
        return _each(index_map.width, near[:, None], task, facets.reshape(-1, 1), then, tables)

    def run(self, soft: bool, faces: Array, task: _PieceTask, tables: Tables) -> Tables:
        """Tests either the faces or the vertices of each task's piece against its collider."""
        worlds, pool = self.index_map
        count = worlds.soft.materials.clusters.shape[1]
        near, clusters = self.clusters_near(task.piece, leaf_boxes(pool, worlds.bvh, task.collider), 0, count)
        near &= ((arange(count) < worlds.static.soft.face_clusters) == faces)[None]
        near &= ~(faces & is_plane(take(worlds.colliders.kind, task.collider)))[:, None]
        then = functools.partial(self.against_cluster, soft, faces)
        return _each(self.index_map.cluster_width, near, task, clusters, then, tables)


def _task(index_map: IndexMap, numbers: Array) -> _PieceTask:
    """Decodes task numbers. There is one for each side of each pair, and after those one for each body."""
    worlds, pool = index_map
    alone = numbers >= 2 * worlds.pairs.flags.shape[0]
    pair, second = only(~alone, numbers >> 1), (numbers & 1) == 1
    bodies, parts = pair_ends(pool, worlds.pairs.bodies, pair), part_ends(pool, worlds.pairs, pair)
    body = only(used(numbers), numbers - 2 * worlds.pairs.flags.shape[0])
    own = only(used(body), body + world_of(body, pool.slots) * (pool.parts - pool.slots))
    piece, collider = jnp.where(second, bodies[1], bodies[0]), jnp.where(second, parts[0], parts[1])
    return _PieceTask(jnp.where(alone, body, piece), jnp.where(alone, own, collider), pair)


def _tasks(index_map: IndexMap, pairs: Rows, mask: Array, soft: bool) -> Rows:
    """Lists the task numbers of pieces against other pieces and themselves if `soft`, or else against rigid shapes."""
    worlds, pool = index_map
    self_collides, count = worlds.soft.materials.self_collision, worlds.pairs.flags.shape[0]

    def add_pairs(rows: Array, tasks: Rows) -> Rows:
        ends = index_map.soft_of_pieces(pair_ends(pool, worlds.pairs.bodies, rows))
        wanted = used(ends) & (used(ends[::-1]) == soft) & ((ends != ends[::-1]) | take(self_collides, ends))
        if worlds.pairs.triangle is not None:  # a pair with a mesh has several rows
            wanted &= (take(worlds.pairs.triangle, rows) != IDLE)[None]
        return tasks.append((2 * rows[:, None] + arange(2)[None]).ravel(), wanted.T.ravel())

    width = ceil_divide(4 * index_map.width, worlds.soft.materials.clusters.shape[1])
    tasks = pairs.fold(
        add_pairs, Rows.empty(2 * count + pool.size, width if pool.mode.native else min(width, 2 * count + pool.size))
    )
    if not soft:
        return tasks
    bodies = arange(pool.size)
    return tasks.append(2 * count + bodies, mask & holds(self_collides, index_map.soft_of_pieces(bodies)))


def find_soft_contacts(original: State, pool: Pool, mask: Array, listed: Rows) -> State:
    """Updates the soft contacts of the listed pairs and pieces, and with them the flags of those pairs."""
    worlds = lax.stop_gradient(original)
    index_map, pairs = (
        IndexMap(worlds, pool),
        listed.filter(functools.partial(has_end_in, worlds, pool, worlds.soft.proxies.soft >= 0)),
    )
    involved = pairs.fold(lambda rows, marked: put(marked, pair_ends(pool, worlds.pairs.bodies, rows), True), mask)
    clusters, contacts = index_map.clusters(index_map.having(involved)), worlds.soft.contacts

    def enclose(rows: Array, boxes: Array) -> Array:
        facets = index_map.facets_in(rows)
        return put(
            boxes,
            rows,
            _FacetSearch(index_map, boxes)
            .facet_boxes(index_map.corners(facets.ravel()))
            .reshape(*facets.shape, 6)
            .min(1),
        )

    blank = jnp.full((worlds.soft.materials.clusters[..., 0].size, 6), EMPTY, worlds.dt.dtype)
    search = _FacetSearch(index_map, clusters.fold(enclose, blank))
    tables = contacts.pick(*COLUMNS) | refresh_contacts(index_map, index_map.contacts_in(clusters, contacts.flags))
    tables["inside"] = jnp.zeros(worlds.pairs.flags.shape, bool)  # for each pair, whether a facet is in its sensor
    for soft in [False] * bool(worlds.static.geometries) + [True] * worlds.static.soft.meets:
        tasks = _tasks(index_map, pairs, mask, soft)

        def search_phase(phase: Array, tables: Tables, tasks: Rows = tasks, soft: bool = soft) -> Tables:
            """Searches the vertices first, because a face counts only where it is deeper than they are."""
            return tasks.fold(lambda rows, tables: search.run(soft, phase == 1, _task(index_map, rows), tables), tables)

        tables = count_up(2, search_phase, tables)
    inside = tables.pop("inside")
    index_map = IndexMap(with_soft(worlds, contacts=tables), pool)
    tables["flags"], flags = prune_contacts(index_map, index_map.contacts_in(clusters, tables["flags"]), pairs, inside)
    return with_pairs(with_soft(original, contacts=tables), flags=flags)
