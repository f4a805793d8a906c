"""Implements the public functions that read and change soft bodies."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxsleep._base.constants import CHEBYSHEV_ROUNDS
from jaxsleep._base.rules import NOT_NEGATIVE, POSITIVE, VECTOR, Rule
from jaxsleep._base.status import Status
from jaxsleep._edits.body_rows import differs
from jaxsleep._edits.soft.proxies import PIECE_KEYWORDS, set_attachments
from jaxsleep._edits.wake import islands_of, wake_neighbours, with_woken
from jaxsleep._edits.write import edit, report_fault, resolve
from jaxsleep._runtime.access import only, put, take, used
from jaxsleep._runtime.lists import arange
from jaxsleep._runtime.math import any_of
from jaxsleep._runtime.pool import Mode
from jaxsleep._runtime.primitives import eager
from jaxsleep._sleep.detect_writes import fingerprint
from jaxsleep._soft.indexing import IndexMap
from jaxsleep._soft.masses import rounds_needed
from jaxsleep._soft.proxies import fit_pieces
from jaxsleep._state.arguments import Reader, Values, check_concrete, is_known, is_traced, suggestion
from jaxsleep._state.batch import each_world
from jaxsleep._state.bodies import WRITABLE
from jaxsleep._state.flags import Pending
from jaxsleep._state.handles import Body, look_up, require_distinct, select_bodies
from jaxsleep._state.soft import FACET_CONTACTS
from jaxsleep._state.state import State, check_state, pool_of, with_bodies, with_soft

_MATERIALS = {
    "mass": POSITIVE,
    "stiffness": POSITIVE,
    "bending": NOT_NEGATIVE,
    "poisson": Rule((), "from 0 to less than 0.5", lambda x: (x >= 0) & (x < 0.5)),
    "internal_damping": NOT_NEGATIVE,
    "radius": POSITIVE,
    "tear_strain": POSITIVE,
}
_UNUSED_MATERIAL = {1: "poisson", 2: "poisson", 3: "bending"}
_UNCHANGED: Any = object()


class SoftView(struct.PyTreeNode):
    """Holds the result of `get_soft_body`. The first seven fields have a row for each vertex."""

    particles: Array  # its row in `state.particles`
    position: Array
    velocity: Array
    pinned: Array
    attached_to: Array  # a slot, or -1
    reaction: Array  # N, of its pin or its attachment on it, averaged over the last step
    awake: Array
    mass: Array
    stiffness: Array
    bending: Array
    poisson: Array
    internal_damping: Array
    radius: Array
    tear_strain: Array


def read_materials(reader: Reader, given: Values) -> Values:
    """Checks the material keywords, and drops those that are `None`."""

    def read(name: str, value: Any) -> Any:
        never = name == "tear_strain" and not is_traced(value) and np.array_equal(value, np.inf)
        return np.array(np.inf, reader.dtype) if never else reader.numbers(name, value, _MATERIALS[name])[0]

    return {name: read(name, value) for name, value in given.items() if value is not None}


def read_vertex_numbers(reader: Reader, name: str, given: Any, count: int) -> np.ndarray:
    """Converts a mask, or vertex numbers that may count from the end, to checked numbers from 0."""
    check_concrete(f"choosing the {name} of a soft body", given)
    numbers = np.zeros(0, int) if np.size(given) == 0 else reader.array(name, given, "iub", "vertex numbers, or a mask")
    if numbers.dtype == bool and numbers.shape != (count,):
        raise ValueError(f"a mask for {name} of {reader.describe(0)} must have shape ({count},), got {numbers.shape}")
    numbers = np.flatnonzero(numbers) if numbers.dtype == bool else numbers.astype(int)
    for number in numbers[(numbers < -count) | (numbers >= count)]:
        raise ValueError(
            f"{name} of {reader.describe(0)} has vertex {number}, but its vertices go from 0 to {count - 1}"
        )
    return numbers % count


def require_solvable(reader: Reader, dimension: int, materials: Values, substep: Any) -> None:
    """Raises if a soft body needs more than `CHEBYSHEV_ROUNDS` rounds. Traced values are not checked."""
    if is_known((materials, substep)):
        rounds = np.max(rounds_needed(np, dimension, *jax.tree.map(np.asarray, (materials, substep)))[0])
        if rounds > CHEBYSHEV_ROUNDS:
            factor = rounds / CHEBYSHEV_ROUNDS
            raise ValueError(
                f"{reader.describe(0)} is too stiff for its mass and its smallest elements. Make its stiffness and "
                f"bending {factor**2:.2g} times lower, or those elements {factor:.2g} times wider, "
                "or dt that much shorter."
            )


def _select(state: State, soft: Any) -> tuple[int, Body, Reader]:
    """Returns the number, the handle and an argument reader of one soft body."""
    check_state(state)
    handle, shape, reader = select_bodies(state, soft, masks=False)
    check_concrete("choosing a soft body", handle, "Close over its handle, or use its name.")
    slots = [body.slot for body in state.static.soft.bodies]
    if shape != () or handle.index[0] not in slots:
        raise ValueError(f"soft must be one SoftBody from add_soft_body, or its name, got {soft!r}")
    return slots.index(handle.index[0]), handle, reader


@functools.partial(eager.jit, static=1)
def _view(number: int, state: State, handle: Body) -> SoftView:
    def view(state: State) -> SoftView:
        soft, rows = state.soft, jnp.array(state.static.soft.particles(number), "int32")
        own = soft.particles.rows(rows, "position", "velocity", "pinned", "reaction", "holder", "piece")
        attachment_force = take(soft.contacts.load, (state.static.soft.faces + rows) * FACET_CONTACTS)
        own["reaction"] += jnp.where((own["holder"] >= 0)[:, None], attachment_force, 0)
        own |= {"attached_to": own.pop("holder"), "awake": take(state.bodies.awake, own.pop("piece"))}
        values = own | soft.materials.rows(jnp.int32(number), *_MATERIALS)
        return SoftView(
            rows, **jax.tree.map(lambda x: jnp.where(look_up(state, handle)[0][0], x, jnp.zeros_like(x)), values)
        )

    return each_world(view, state)


def get_soft_body(state: State, soft: Any) -> SoftView:
    """Reads one soft body: the keywords of `set_soft_body`, and `particles`, `reaction` and `awake` for each vertex."""
    number, handle, _ = _select(state, soft)
    return _view(number, state, handle)


def _edit(number: int, state: State, handle: Body, rows: Array, given: dict[str, Values], wake: Array) -> State:
    """Applies `set_soft_body` to one world. An invalid value sets a status bit, and nothing is written."""
    state, (slot,) = resolve(state, handle)
    own, materials, soft = dict(given["particles"]), given["materials"], state.soft
    bad = [~jnp.isfinite(x).all() for x in own.values() if isinstance(x, Array)]
    bad += [~(_MATERIALS[name].holds(x) & (jnp.isfinite(x) | (name == "tear_strain"))) for name, x in materials.items()]  # type: ignore[misc]
    if (holder := own.pop("holder", None)) is not None:
        state, holder = resolve(state, holder)
        bad.append((used(holder) & (take(soft.proxies.soft, holder) >= 0)).any())
    wrong = any_of([jnp.bool_(False), *bad]) & used(slot)
    state, writes = report_fault(state, Status.INVALID_VALUE, wrong[None], slot[None]), used(slot) & ~wrong
    rows, row = only(writes, rows), only(writes, jnp.int32(number))

    old = soft.particles.rows(rows, *vars(soft.particles))
    if "pinned" in own and "velocity" not in own:  # a new pin stops, unless it is given a velocity
        own["velocity"] = jnp.where((own["pinned"] & ~old["pinned"])[:, None], 0, old["velocity"])
    if "position" in own:
        own["residual"] = jnp.where(differs(own["position"], old["position"])[:, None], 0, old["residual"])
    state = with_soft(
        state,
        particles={name: put(getattr(soft.particles, name), rows, x) for name, x in own.items()},
        materials={name: put(getattr(soft.materials, name), row, x) for name, x in materials.items()},
    )
    state = state if holder is None else set_attachments(state, rows, jnp.broadcast_to(holder, rows.shape))

    pieces = (soft.proxies.soft == number) & writes
    moved = any_of(
        [
            jnp.zeros(len(rows), bool),
            *(differs(x, old[name]) for name, x in state.soft.particles.rows(rows, *own, "holder").items()),
        ]
    )
    changed = put(jnp.zeros_like(pieces), only(moved & used(rows), old["piece"]), True)
    changed |= pieces & any_of([False, *(x != getattr(soft.materials, name)[number] for name, x in materials.items())])
    slots = arange(len(pieces))
    if given["pieces"]:
        values = {name: jnp.broadcast_to(x, (len(slots), *x.shape[1:])) for name, x in given["pieces"].items()}
        state = wake_neighbours(edit(state, Body(jnp.where(pieces, slots, -1), 0 * slots - 1), values, wake & pieces))
    return _refitted(state, pieces, changed, wake)


def _refitted(state: State, pieces: Array, changed: Array, wake: Array) -> State:
    """Refits the proxies of `pieces`, and wakes those that have `changed` if `wake` is set.

    Unchanged pieces are fitted too, so that derivatives reach them.
    """
    before, slots = state.bodies, arange(len(pieces))
    dt, sleep = jax.tree.map(lambda x: x[None], (state.dt, state.sleep))  # as in a pool of one world
    index_map = IndexMap(dataclasses.replace(state, dt=dt, sleep=sleep), pool_of(state, Mode(native=False)))
    state = dataclasses.replace(fit_pieces(index_map, pieces, listed=False), dt=state.dt, sleep=state.sleep)
    woken = changed & wake
    state = with_bodies(
        state,
        seen=jnp.where(pieces[:, None], fingerprint(jax.lax.stop_gradient(state.bodies.pick(*WRITABLE))), before.seen),
        pending=before.pending | changed.astype("uint8") * Pending.VISIT,
        quiet_time=jnp.where(woken, -1, before.quiet_time),
    )
    return with_woken(state, islands_of(state.bodies, only(woken, slots)))


@functools.partial(eager.jit, static=1)
def _set(number: int, state: State, *arguments: Any) -> State:
    return each_world(functools.partial(_edit, number), state, *arguments)


def set_soft_body(
    state: State,
    soft: Any,
    *,
    vertices: Any = None,
    position: Any = None,
    velocity: Any = None,
    pinned: Any = None,
    attached_to: Any = _UNCHANGED,
    wake: Any = True,
    **keywords: Any,
) -> State:
    """Changes one soft body, and wakes it unless `wake` is False. An omitted keyword keeps its value.

    Args:
        vertices: The vertices that `position`, `velocity`, `pinned` and `attached_to` apply to; by default all.
        pinned: True or False. A pinned vertex keeps its velocity, whatever pulls at it.
        attached_to: A rigid body, to which they are attached where they are; or `None`, to release them.
        keywords: `mass`, `stiffness`, `bending`, `poisson`, `internal_damping`, `radius`, `tear_strain`, and those of
            `set_body` that `add_soft_body` takes.
    """
    number, handle, reader = _select(state, soft)
    static, sizes = state.static.soft, state.static.soft.bodies[number]
    known = {*_MATERIALS, *PIECE_KEYWORDS} - {_UNUSED_MATERIAL[sizes.dimension], "awake"}
    for name in keywords.keys() - known:
        raise TypeError(f"{reader.describe(0)} takes no keyword {name!r} here.{suggestion(name, known)}")
    if keywords.get("tear_strain") is not None and not static.tears:
        raise ValueError(
            f"{reader.describe(0)} cannot tear in this scene. "
            "Build it with a tear_strain, or with Capacity(spare_particles=...)."
        )
    chosen = read_vertex_numbers(
        reader, "vertices", range(sizes.vertices) if vertices is None else vertices, sizes.vertices
    )
    each = reader._replace(bodies=chosen.shape)
    vertex = Reader(None, None, lambda row: f"vertex {chosen.ravel()[row]} of {reader.describe(0)}")
    require_distinct(chosen.ravel(), vertex)
    own = {
        name: each.numbers(name, x, VECTOR)
        for name, x in (("position", position), ("velocity", velocity))
        if x is not None
    }
    own |= {} if pinned is None else {"pinned": each.flags("pinned", pinned)}
    if attached_to is not _UNCHANGED:
        own["holder"], shape, _ = select_bodies(state, -1 if attached_to is None else attached_to, masks=False)
        if shape not in ((), chosen.shape):
            raise ValueError(
                f"attached_to must be one body or one for each vertex, got shape {shape} for {chosen.shape}"
            )
        if is_known(index := own["holder"].index) and np.isin(index, [body.slot for body in static.bodies]).any():
            raise ValueError(f"attached_to of {reader.describe(0)} must be a rigid body, got a soft one")
    materials = read_materials(reader, {name: keywords.pop(name) for name in _MATERIALS if name in keywords})
    if materials and is_known((present := state.soft.materials.pick(*_MATERIALS, "rates"), state.dt)):
        present = {name: np.take(np.asarray(x), number, state.steps.ndim) for name, x in present.items()}
        require_solvable(reader, sizes.dimension, present | materials, np.asarray(state.dt) / state.static.substeps)
    given = {"particles": own, "materials": materials, "pieces": reader.keywords(keywords)}
    rows = (static.particles(number).start + chosen.ravel()).astype("int32")
    return _set(number, state, handle, rows, given, reader.flags("wake", wake)[0])
