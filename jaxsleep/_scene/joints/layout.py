"""Divides a scene's joints into articulations and chains, and makes their tables."""

import collections
from typing import Any, NamedTuple

import numpy as np

from jaxsleep._edits.shape_rows import joined
from jaxsleep._joints.kinematics import carriers_of
from jaxsleep._runtime.graph.forests import groups, padded, spanning
from jaxsleep._runtime.graph.forests import paths as cover_with_chains
from jaxsleep._scene.joints.plan import JointForm, JointPlan, Tendon, joint_rows
from jaxsleep._state.arguments import Values, check_concrete
from jaxsleep._state.compliance import AxisCompliance
from jaxsleep._state.flags import Kind
from jaxsleep._state.joints import (
    AXES,
    DERIVED,
    Articulations,
    Axes,
    Chains,
    Drive,
    JointKind,
    Joints,
    Links,
    Multibody,
    Sites,
)


class Sizes(NamedTuple):
    """Holds the capacities of the joint tables, apart from the number of body slots."""

    joints: int
    articulations: int
    nodes: int
    dofs: int
    derived: int
    chains: int
    places: int
    exclusions: int

    @classmethod
    def of(cls, multibody: Multibody) -> "Sizes":
        (articulations, nodes), (derived, dofs) = (
            multibody.articulations.above.shape[-2:],
            multibody.articulations.coupling.shape[-2:],
        )
        chain_count, places = multibody.chains.joints.shape[-2:]
        return cls(
            multibody.joints.kind.shape[-1],
            articulations,
            nodes,
            dofs,
            derived,
            chain_count,
            places,
            multibody.links.exclusions.shape[-1],
        )


def blank_multibody(sizes: Sizes, slots: int, dtype: Any) -> Multibody:
    """Returns joint tables of these sizes, to be filled in."""

    def none(*shape: int) -> Any:
        return np.full(shape, -1, "int32")

    def zeros(*shape: int, dtype: Any = dtype) -> Any:
        return np.zeros(shape, dtype)

    count, articulations, nodes, dofs, derived, chains, places, exclusions = sizes
    return Multibody(
        Joints(
            kind=zeros(count, dtype="int8"),
            alive=~zeros(count, dtype=bool),
            articulation=none(count),
            bodies=none(count, 2),
            frames=zeros(count, 2, 7),
            exclusion=none(count),
            reaction=zeros(count, 6),
            restless=zeros(count, dtype=bool),
        ),
        Axes(zeros(count * AXES, Drive.size()), zeros(count * AXES), zeros(count * AXES), zeros(count * AXES, 4)),
        Articulations(
            alive=~zeros(articulations, dtype=bool),
            breakable=zeros(articulations, dtype=bool),
            **{name: none(articulations, nodes) for name in ("joints", "links", "above", "carriers")},
            ancestry=zeros(articulations, nodes, nodes, dtype=bool),
            **{name: none(articulations, dofs + derived) for name in ("coordinates", "axes")},
            coupling=zeros(articulations, derived, dofs),
            curved=none(articulations, derived),
            curve=zeros(articulations, derived, 6),
            twists=zeros(articulations, nodes, 2, 6),
        ),
        Chains(none(chains, places), zeros(chains, places, dtype=bool), zeros(chains, dtype=bool)),
        Links(none(slots), none(slots, exclusions)),
    )


def _reduced(rows: Values, edges: list[list[int]]) -> list[int]:
    """Selects the joints of all articulations, as a spanning forest.

    A joint that would close a loop or give a body a second parent is left to impulses.
    """
    form, further = rows["form"], (rows["follows"] >= 0) | (rows["kind"] == JointKind.TIE)
    sets = groups(
        edges, np.flatnonzero((form > JointForm.MODEL) & (form < JointForm.IMPULSES) & (np.max(edges, 1) >= 0))
    )
    wanted = [joint for joints in sets if form[joints].min() < JointForm.EITHER for joint in joints]
    modelled = np.flatnonzero((form == JointForm.MODEL) & ~further & (np.array(edges)[:, 1] >= 0)).tolist()
    # The articulation of a model cannot be taken apart, so joints that can be removed stay out of it.
    taken = {edges[joint][1] for joint in modelled}
    wanted = sorted((joint for joint in wanted if taken.isdisjoint(edges[joint])), key=lambda joint: form[joint])
    kept = modelled + spanning(edges, wanted)
    return kept + [
        joint for joint in np.flatnonzero((form == JointForm.MODEL) & further).tolist() if max(edges[joint]) >= 0
    ]


class _ArticulationPlan(NamedTuple):
    """Lists the nodes and coordinates of one articulation."""

    joints: list[int]  # parents first
    above: list[int]
    dofs: list[int]  # rows of axes
    derived: list[int]
    ties: list[int]  # joints of `JointKind.TIE`

    @classmethod
    def of(cls, rows: Values, members: list[int], tendons: dict[int, Tendon]) -> "_ArticulationPlan":
        kind, bodies, follows = rows["kind"], rows["bodies"], rows["follows"]
        nodes, ties = ([j for j in sorted(members) if (kind[j] == JointKind.TIE) == tie] for tie in (False, True))
        last, below = {bodies[j, 1]: j for j in nodes}, collections.defaultdict(list)
        before = {j: follows[j] if follows[j] >= 0 else last.get(bodies[j, 0], -1) for j in nodes}
        for joint in nodes:
            below[before[joint]].append(joint)
        joints = list(below[-1])
        for joint in joints:
            joints += below[joint]
        dofs = [joint * AXES + axis for joint in joints for axis in JointKind.MOVING[kind[joint]]]
        derived = [j * AXES + DERIVED for j in ties if j in tendons]
        return cls(joints, [joints.index(before[j]) if before[j] >= 0 else -1 for j in joints], dofs, derived, ties)

    def write(self, multibody: Any, row: int, rows: Values, tendons: dict[int, Tendon]) -> None:
        """Fills in this articulation's row of the NumPy tables, in place."""
        table, count, first_derived = (
            multibody.articulations,
            len(self.joints),
            multibody.articulations.coupling.shape[-1],
        )
        links = np.where(np.isin(self.joints, rows["follows"]), -1, rows["bodies"][self.joints, 1])
        table.joints[row, :count], table.links[row, :count], table.above[row, :count] = self.joints, links, self.above
        table.breakable[row] = (rows["form"][self.joints] != JointForm.MODEL).all()
        multibody.joints.articulation[self.joints + self.ties], multibody.links.articulation[links[links >= 0]] = (
            row,
            row,
        )
        for node, above in enumerate(self.above):
            table.ancestry[row, node] = table.ancestry[row, above] if above >= 0 else False
            table.ancestry[row, node, node] = True
        for place, axis in (*enumerate(self.dofs), *enumerate(self.derived, first_derived)):
            table.axes[row, place] = axis
            if axis // AXES in self.joints:
                table.coordinates[row, place] = self.joints.index(axis // AXES) * AXES + axis % AXES
        table.carriers[row] = carriers_of(table.ancestry[row], table.coordinates[row], first_derived)
        dof_of = {axis // AXES: place for place, axis in enumerate(self.dofs)}
        for place, axis in enumerate(self.derived):
            if tendon := tendons.get(axis // AXES):
                table.curved[row, place], table.curve[row, place] = dof_of.get(tendon.curved, -1), tendon.curve
                for joint, weight in tendon.terms:
                    table.coupling[row, place, dof_of.get(joint, 0)] += weight * (joint in dof_of)


def _exclusions(rows: Values, excluded: list[tuple[int, int]], slots: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns `Links.exclusions` and `Joints.exclusion`.

    One entry serves both bodies. A joint's goes to its child, and that of an `excluded` pair to the shorter list.
    """
    lists, columns = [list[int]() for _ in range(slots)], np.full(len(rows["kind"]), -1, "int32")
    for joint in np.flatnonzero(rows["exclusions"]):
        parent, child = rows["bodies"][joint]
        columns[joint] = len(lists[child])
        lists[child].append(parent)
    for a, b in excluded:
        holder, other = (a, b) if len(lists[a]) < len(lists[b]) else (b, a)
        lists[holder].append(other)
    return padded(lists), columns


def _is_closed(chain: list[tuple[int, bool]], edges: list[list[int]], degrees: collections.Counter[int]) -> bool:
    """Returns whether both ends of a chain are held, by an immobile body or by other joints."""
    (first, forward), (last, onward) = chain[0], chain[-1]
    return all(end < 0 or degrees[end] > 1 for end in (edges[first][not forward], edges[last][onward]))


def _lay_out(plan: JointPlan, dynamic: np.ndarray, dtype: Any) -> tuple[Multibody, list[list[int]]]:
    """Returns the joint tables, and the dynamic bodies of each connected set of joints."""

    def edges_of(rows: Values) -> list[list[int]]:
        return np.where((rows["bodies"] >= 0) & dynamic[rows["bodies"]], rows["bodies"], -1).tolist()

    rows = joined([joint_rows(JointKind.FIXED, [], JointForm.IMPULSES), *plan.joints], 0)
    edges, given = edges_of(rows), len(rows["kind"])
    reduced = _reduced(rows, edges) if given else []
    roots = sorted({edges[joint][0] for joint in reduced} - {edges[joint][1] for joint in reduced} - {-1})
    rows = joined([rows, joint_rows(JointKind.FREE, [(-1, root) for root in roots], JointForm.REDUCED)], 0)
    edges, tendons, count = edges_of(rows), {tendon.joint: tendon for tendon in plan.tendons}, len(rows["kind"])
    articulations = [
        _ArticulationPlan.of(rows, members, tendons) for members in groups(edges, [*reduced, *range(given, count)])
    ]

    removable = [joint for joint in range(given) if rows["form"][joint] != JointForm.MODEL]
    in_articulations = set(reduced)
    chains = [
        chain
        for reserve in (False, True)
        for chain in cover_with_chains(edges, [j for j in removable if (j in in_articulations) == reserve])
    ]
    exclusions, columns = _exclusions(rows, plan.excluded_pairs, len(dynamic))

    def most(name: str, least: int) -> int:
        return max([least, *(len(getattr(articulation, name)) for articulation in articulations)])

    places, shape = (
        padded([[joint for joint, _ in chain] for chain in chains]),
        (most("joints", 1), most("dofs", 1), most("derived", 0)),
    )
    multibody: Any = blank_multibody(
        Sizes(count, len(articulations), *shape, len(chains), places.shape[1], exclusions.shape[1]), len(dynamic), dtype
    )
    for row, articulation in enumerate(articulations):
        articulation.write(multibody, row, rows, tendons)
    degrees = collections.Counter(node for edge in edges for node in edge)
    forward = padded([[forward for _, forward in chain] for chain in chains], fill=0).astype(bool)
    closed = np.array([_is_closed(chain, edges, degrees) for chain in chains], bool)
    floats = {name: rows[name].astype(dtype) for name in ("frames", "drive", "position")}
    compliance = rows["compliance"].astype(dtype).reshape(-1, AxisCompliance.size())
    multibody = multibody.replace(
        joints=multibody.joints.replace(
            kind=rows["kind"], bodies=rows["bodies"], frames=floats["frames"], exclusion=columns
        ),
        axes=multibody.axes.replace(
            drive=floats["drive"].reshape(-1, Drive.size()),
            position=floats["position"].reshape(-1),
            compliance=compliance if compliance.any() else None,
        ),
        chains=Chains(places, forward, closed),  # type: ignore[arg-type]
        links=multibody.links.replace(exclusions=exclusions),
    )
    return multibody, [
        sorted({node for joint in joints for node in edges[joint]} - {-1}) for joints in groups(edges, range(count))
    ]


def with_joint_tables(plan: JointPlan, bodies: Values, dtype: Any) -> tuple[Values, Values]:
    """Returns the body table as the plan changes it, and the `multibody` and `sites` tables if any."""
    tables: Values = {}
    if plan.joint_count or plan.excluded_pairs:
        check_concrete(
            "a scene with joints", bodies["kind"], "The kinds of its bodies decide which form articulations."
        )
        dynamic, island = bodies["kind"] == Kind.DYNAMIC, np.arange(len(bodies["kind"]), dtype="int32")
        tables["multibody"], joined_sets = _lay_out(plan, dynamic, dtype)
        for slots in filter(None, joined_sets):
            island[slots] = slots[0]
        bodies = bodies | {"island": np.where(dynamic, island, -1)}
    if plan.site_count:
        sites = joined(plan.sites, 0)
        tables["sites"] = Sites(sites["body"], sites["pose"].astype(dtype))
    return bodies, tables
