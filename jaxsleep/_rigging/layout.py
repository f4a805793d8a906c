"""Divides a scene's joints into trees and paths, and makes their tables."""

import collections
from typing import Any, NamedTuple

import numpy as np

from jaxsleep._edits.arguments import Values, check_concrete, namespace
from jaxsleep._edits.shapes import joined
from jaxsleep._flags import Kind
from jaxsleep._graph.forests import groups, padded, paths, spanning
from jaxsleep._math import TINY
from jaxsleep._rig import AXES, DERIVED, Axes, JointKind, Joints, Law, Links, Paths, Rig, Sites, Trees
from jaxsleep._rigging.plan import Form, Plan, Tendon, joint_rows


class Sizes(NamedTuple):
    """The capacities of a rig, but for the slots."""

    joints: int
    trees: int
    nodes: int
    freedoms: int
    derived: int
    paths: int
    places: int
    shuns: int

    @classmethod
    def of(cls, rig: Rig) -> "Sizes":
        (trees, nodes), (derived, freedoms) = rig.trees.above.shape[-2:], rig.trees.coupling.shape[-2:]
        runs, places = rig.paths.joints.shape[-2:]
        return cls(rig.joints.kind.shape[-1], trees, nodes, freedoms, derived, runs, places, rig.links.shuns.shape[-1])


def blank_rig(sizes: Sizes, slots: int, dtype: Any) -> Rig:
    def none(*shape: int) -> Any:
        return np.full(shape, -1, "int32")

    def zeros(*shape: int, dtype: Any = dtype) -> Any:
        return np.zeros(shape, dtype)

    count, trees, nodes, freedoms, derived, runs, places, shuns = sizes
    return Rig(
        Joints(
            kind=zeros(count, dtype="int8"),
            alive=~zeros(count, dtype=bool),
            tree=none(count),
            bodies=none(count, 2),
            frames=zeros(count, 2, 7),
            shun=none(count),
            reaction=zeros(count, 6),
            restless=zeros(count, dtype=bool),
        ),
        Axes(zeros(count * AXES, Law.size()), zeros(count * AXES), zeros(count * AXES), zeros(count * AXES, 4)),
        Trees(
            alive=~zeros(trees, dtype=bool),
            breakable=zeros(trees, dtype=bool),
            **{name: none(trees, nodes) for name in ("joints", "links", "above")},
            ancestry=zeros(trees, nodes, nodes, dtype=bool),
            **{name: none(trees, freedoms + derived) for name in ("coordinates", "axes")},
            coupling=zeros(trees, derived, freedoms),
            curved=none(trees, derived),
            curve=zeros(trees, derived, 6),
            twists=zeros(trees, nodes, 2, 6),
        ),
        Paths(none(runs, places), zeros(runs, places, dtype=bool), zeros(runs, dtype=bool)),
        Links(none(slots), none(slots, shuns)),
    )


def _reduced(rows: Values, edges: list[list[int]]) -> list[int]:
    """The joints of all trees. One that would close a loop or give a body a second parent is left to impulses."""
    form, further = rows["form"], (rows["follows"] >= 0) | (rows["kind"] == JointKind.TIE)
    sets = groups(edges, np.flatnonzero((form > Form.MODEL) & (form < Form.IMPULSES) & (np.max(edges, 1) >= 0)))
    wanted = [joint for joints in sets if form[joints].min() < Form.EITHER for joint in joints]
    modelled = np.flatnonzero((form == Form.MODEL) & ~further & (np.array(edges)[:, 1] >= 0)).tolist()
    # The tree of a model cannot be taken apart, so joints that can be removed stay out of it.
    taken = {edges[joint][1] for joint in modelled}
    wanted = sorted((joint for joint in wanted if taken.isdisjoint(edges[joint])), key=lambda joint: form[joint])
    kept = modelled + spanning(edges, wanted)
    return kept + [joint for joint in np.flatnonzero((form == Form.MODEL) & further).tolist() if max(edges[joint]) >= 0]


class _Tree(NamedTuple):
    joints: list[int]  # parents first
    above: list[int]
    freedoms: list[int]  # rows of axes
    derived: list[int]
    ties: list[int]

    @classmethod
    def of(cls, rows: Values, members: list[int], tendons: dict[int, Tendon]) -> "_Tree":
        kind, bodies, follows = rows["kind"], rows["bodies"], rows["follows"]
        nodes, ties = ([j for j in sorted(members) if (kind[j] == JointKind.TIE) == tie] for tie in (False, True))
        last, below = {bodies[j, 1]: j for j in nodes}, collections.defaultdict(list)
        before = {j: follows[j] if follows[j] >= 0 else last.get(bodies[j, 0], -1) for j in nodes}
        for joint in nodes:
            below[before[joint]].append(joint)
        joints = list(below[-1])
        for joint in joints:
            joints += below[joint]
        freedoms = [joint * AXES + axis for joint in joints for axis in JointKind.MOVING[kind[joint]]]
        derived = [j * AXES + DERIVED for j in joints + ties if kind[j] == JointKind.BALL or j in tendons]
        return cls(joints, [joints.index(before[j]) if before[j] >= 0 else -1 for j in joints], freedoms, derived, ties)

    def write(self, rig: Any, row: int, rows: Values, tendons: dict[int, Tendon]) -> None:
        table, count, first_derived = rig.trees, len(self.joints), rig.trees.coupling.shape[-1]
        links = np.where(np.isin(self.joints, rows["follows"]), -1, rows["bodies"][self.joints, 1])
        table.joints[row, :count], table.links[row, :count], table.above[row, :count] = self.joints, links, self.above
        table.breakable[row] = (rows["form"][self.joints] != Form.MODEL).all()
        rig.joints.tree[self.joints + self.ties], rig.links.tree[links[links >= 0]] = row, row
        for node, above in enumerate(self.above):
            table.ancestry[row, node] = table.ancestry[row, above] if above >= 0 else False
            table.ancestry[row, node, node] = True
        for place, axis in (*enumerate(self.freedoms), *enumerate(self.derived, first_derived)):
            table.axes[row, place] = axis
            if axis // AXES in self.joints:
                table.coordinates[row, place] = self.joints.index(axis // AXES) * AXES + axis % AXES
        freedom = {axis // AXES: place for place, axis in enumerate(self.freedoms)}
        for place, axis in enumerate(self.derived):
            if tendon := tendons.get(axis // AXES):
                table.curved[row, place], table.curve[row, place] = freedom.get(tendon.curved, -1), tendon.curve
                for joint, weight in tendon.terms:
                    table.coupling[row, place, freedom.get(joint, 0)] += weight * (joint in freedom)


def _shuns(rows: Values, shunned: list[tuple[int, int]], slots: int) -> tuple[np.ndarray, np.ndarray]:
    """`Links.shuns` and `Joints.shun`. One entry serves both bodies, so the shorter list takes it."""
    lists, columns = [list[int]() for _ in range(slots)], np.full(len(rows["kind"]), -1, "int32")
    for joint in np.flatnonzero(rows["shuns"]):
        parent, child = rows["bodies"][joint]
        columns[joint] = len(lists[child])
        lists[child].append(parent)
    for a, b in shunned:
        holder, other = (a, b) if len(lists[a]) < len(lists[b]) else (b, a)
        lists[holder].append(other)
    return padded(lists), columns


def _is_closed(path: list[tuple[int, bool]], edges: list[list[int]], degrees: collections.Counter[int]) -> bool:
    (first, forward), (last, onward) = path[0], path[-1]
    return all(end < 0 or degrees[end] > 1 for end in (edges[first][not forward], edges[last][onward]))


def _lay_out(plan: Plan, dynamic: np.ndarray, dtype: Any) -> tuple[Rig, list[list[int]]]:
    """Also returns the dynamic bodies of each connected set of joints."""

    def edges_of(rows: Values) -> list[list[int]]:
        return np.where((rows["bodies"] >= 0) & dynamic[rows["bodies"]], rows["bodies"], -1).tolist()

    rows = joined([joint_rows(JointKind.FIXED, [], Form.IMPULSES), *plan.joints], 0)
    edges, given = edges_of(rows), len(rows["kind"])
    reduced = _reduced(rows, edges) if given else []
    roots = sorted({edges[joint][0] for joint in reduced} - {edges[joint][1] for joint in reduced} - {-1})
    rows = joined([rows, joint_rows(JointKind.FREE, [(-1, root) for root in roots], Form.REDUCED)], 0)
    edges, tendons, count = edges_of(rows), {tendon.joint: tendon for tendon in plan.tendons}, len(rows["kind"])
    trees = [_Tree.of(rows, members, tendons) for members in groups(edges, [*reduced, *range(given, count)])]

    loose = [joint for joint in range(given) if rows["form"][joint] != Form.MODEL]
    in_trees = set(reduced)
    runs = [
        path for reserve in (False, True) for path in paths(edges, [j for j in loose if (j in in_trees) == reserve])
    ]
    shuns, columns = _shuns(rows, plan.shunned, len(dynamic))

    def most(name: str, least: int) -> int:
        return max([least, *(len(getattr(tree, name)) for tree in trees)])

    places, shape = (
        padded([[joint for joint, _ in path] for path in runs]),
        (most("joints", 1), most("freedoms", 1), most("derived", 0)),
    )
    rig: Any = blank_rig(
        Sizes(count, len(trees), *shape, len(runs), places.shape[1], shuns.shape[1]), len(dynamic), dtype
    )
    for row, tree in enumerate(trees):
        tree.write(rig, row, rows, tendons)
    degrees = collections.Counter(node for edge in edges for node in edge)
    forward = padded([[forward for _, forward in path] for path in runs], fill=0).astype(bool)
    closed = np.array([_is_closed(path, edges, degrees) for path in runs], bool)
    floats = {name: rows[name].astype(dtype) for name in ("frames", "law", "position")}
    rig = rig.replace(
        joints=rig.joints.replace(kind=rows["kind"], bodies=rows["bodies"], frames=floats["frames"], shun=columns),
        axes=rig.axes.replace(law=floats["law"].reshape(-1, Law.size()), position=floats["position"].reshape(-1)),
        paths=Paths(places, forward, closed),  # type: ignore[arg-type]
        links=rig.links.replace(shuns=shuns),
    )
    return rig, [
        sorted({node for joint in joints for node in edges[joint]} - {-1}) for joints in groups(edges, range(count))
    ]


def rigged(plan: Plan, bodies: Values, colliders: Values, dtype: Any) -> tuple[Values, Values, Values]:
    """The tables of bodies and colliders as the plan changes them, and the `rig` and `sites` if there are any."""
    tables: Values = {}
    if plan.joint_count or plan.shunned:
        check_concrete("a scene with joints", bodies["kind"], "The kinds of its bodies decide which form trees.")
        dynamic, island = bodies["kind"] == Kind.DYNAMIC, np.arange(len(bodies["kind"]), dtype="int32")
        tables["rig"], joined_sets = _lay_out(plan, dynamic, dtype)
        for slots in filter(None, joined_sets):
            island[slots] = slots[0]
        bodies = bodies | {"island": np.where(dynamic, island, -1)}
    if plan.site_count:
        sites = joined(plan.sites, 0)
        tables["sites"] = Sites(sites["body"], sites["pose"].astype(dtype))
    if plan.frictionless:
        chosen, friction = set(plan.frictionless), colliders["friction"]
        mask = np.array([part in chosen for part in zip(colliders["body"], colliders["number"], strict=True)])
        colliders = colliders | {"friction": namespace(friction).where(mask, -friction - TINY, friction)}
    return bodies, colliders, tables
