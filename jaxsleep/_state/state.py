"""Defines the state, a pytree of fixed-capacity arrays. Shapes are given for one world; a batch adds leading axes."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxsleep._base.config import Hooks, Sleep
from jaxsleep._base.constants import TRIANGLES
from jaxsleep._base.status import Status
from jaxsleep._geometry.assets import Assets
from jaxsleep._geometry.kinds import has_meshes
from jaxsleep._geometry.support import GeometryContext
from jaxsleep._runtime.pool import Mode, Pool
from jaxsleep._state.actuation import ACTUATION_TABLES, Actuators, Drags, Routes, Segments
from jaxsleep._state.bodies import Bodies, Colliders
from jaxsleep._state.compliance import ContactModel, Geoms
from jaxsleep._state.describe import describe_state
from jaxsleep._state.flags import Kind, PairFlag, has
from jaxsleep._state.joints import Multibody, Sites
from jaxsleep._state.node import Node
from jaxsleep._state.particle_view import ParticleView
from jaxsleep._state.soft import Soft, SoftStatic
from jaxsleep._state.visuals import Visuals

T = TypeVar("T")


class DynamicBVH(Node):
    """Holds the broad phase's dynamic AABB tree. A box is stored as (low, -high), so that one `min` merges two."""

    nodes: Array  # (node, 6), level by level from the root; the leaves are enlarged boxes of colliders
    order: Array  # (collider,), the collider of each leaf
    place: Array  # (collider,), the leaf of each collider
    paired_box: Array  # (collider, 6), the box for which the pair table is complete
    paired_filter: Array  # (collider, word), what it could pair with then; see `filters`


class Pairs(Node):
    """Has a row for each two colliders whose enlarged AABBs overlap, as far as there is room."""

    bodies: Array  # (pair, 2), slots
    flags: Array  # (pair,), PairFlag bits
    flipped: Array  # (pair,), whether the second body is the reference
    colour: Array  # (pair,), -1 unless it was solved in the last step
    manifold: Array  # (pair, Manifold)
    anchor: Array  # (pair, Anchor)
    impact_time: Array  # (pair,), s into the step, for which its manifold was made
    warm: Array  # (pair, Load), of the last substep
    load: Array  # (pair, Load), averaged over the last step
    torque: Array  # (pair, 3), N m, of rolling and torsional friction on the second body, in the last substep
    firmness: Array  # (pair,), from 0 to 1, the share of further sweeps that its load asks for
    free: Array  # (pair,), a stack whose entries from `Ledger.pairs` on are the free rows
    past: Array  # (pair,), Past bits
    past_bodies: Array  # (pair, 2), the slots that it had, if it was FREED

    colliders: Any = None  # (pair, 2), in the order of `bodies`; only with parts
    material: Any = None  # (pair, Material); only with parts or hooks
    # Only with meshes. A pair with one has TRIANGLES rows, and each is the manifold of one triangle.
    triangle: Any = None  # (pair,); 0 for other pairs
    siblings: Any = None  # (pair, TRIANGLES), those rows; -1 for other pairs


class Ledger(Node):
    """Holds the bookkeeping of a whole world."""

    pairs: Array  # rows of the pair table in use
    pair_reach: Array  # no row from this one on has ever been used
    backlog: Array  # entries of the backlog in use
    pairs_lost: Array  # rows that were lacking
    chosen: Array  # whether the user chose the number of rows
    awake_bodies: Array  # in the last step
    islands: Array
    bvh_moves: Array  # leaves that moved since the BVH was built
    seen: Array  # (8,), gravity, dt and the sleep settings in the last step
    time_residual: Array  # s
    paused: Array  # whether `advance` has stopped this world
    eventful: Array  # whether the last step had anything to do, so that `Pairs.past` is of that step


class Faults(Node):
    """Records the first occurrence of each status bit."""

    step: Array  # (bit,)
    body: Array  # (bit,), or -1


class Counters(Node):
    """Counts the bodies, islands and contacts of the last step."""

    awake_bodies: Array  # bodies that were simulated
    islands: Array  # asleep or awake
    contacts: Array  # touching pairs, asleep or awake
    solved_contacts: Array  # pairs that the solver worked on


NO_VISUALS = Visuals()


@dataclasses.dataclass(frozen=True)
class Static:
    """Holds what is compiled in, beside the capacities."""

    names: tuple[tuple[str, int], ...]  # with their slots
    geometries: tuple[int, ...]  # the kinds of shape in use
    substeps: int
    friction_mix: str
    assets: Assets = Assets()
    hooks: Hooks = Hooks()
    joint_names: tuple[tuple[str, int], ...] = ()
    site_names: tuple[tuple[str, int], ...] = ()
    soft: SoftStatic = SoftStatic()
    contacts: str = ContactModel.RIGID  # which kinds it can have
    elliptic: bool = False  # whether compliant contacts have elliptic friction cones, and not pyramids
    damps_later: bool = False  # whether any axis has a damping for `later`; see `AxisCompliance`
    stepped_actuators: bool = False  # whether any actuator is `stepped`
    adhesion: bool = False  # whether any adheres
    geom_names: tuple[tuple[str, int, int], ...] = ()  # with their slots and part numbers
    visuals: Visuals = NO_VISUALS
    # Whether a whole call has so few articulations that each gets a chunk to itself. Only a `Template` sets it.
    solitary: bool = False


class State(Node):
    """Holds one world, or a batch of them. Make one with `Scene.build`; docs/reference.md lists its public fields."""

    bodies: Bodies
    gravity: Array  # (3,), m/s²
    dt: Array  # s
    sleep: Sleep
    user: Any
    steps: Array
    time: Array  # s
    status: Array  # Status bits

    colliders: Colliders
    shapes: dict[str, Array]  # what `Scene.add_shape` registered, as (shape, part) columns
    bvh: DynamicBVH
    pairs: Pairs
    backlog: Array  # (entry, 2), the colliders of further pairs, which are not near each other
    ledger: Ledger
    faults: Faults
    static: Static = struct.field(pytree_node=False)
    multibody: Multibody = None  # type: ignore[assignment]  # only with joints, or bodies that exclude each other
    sites: Sites = None  # type: ignore[assignment]  # only with sites
    soft: Soft = None  # type: ignore[assignment]  # only with soft bodies
    # A state has these only if a model file needs them.
    geoms: Geoms = None  # type: ignore[assignment]
    actuators: Actuators = None  # type: ignore[assignment]
    routes: Routes = None  # type: ignore[assignment]
    segments: Segments = None  # type: ignore[assignment]
    drags: Drags = None  # type: ignore[assignment]

    @property
    def particles(self) -> ParticleView:
        """Returns a read-only view of the particles. `set_soft_body` changes them."""
        return ParticleView.of(self.soft, self.bodies)

    @property
    def counters(self) -> Counters:
        """Returns the counts of the last step. Edits leave the pair table alone, so pairs are counted on demand."""
        masks = has(self.pairs.flags, PairFlag.TOUCHING), self.pairs.colour >= 0
        return Counters(self.ledger.awake_bodies, self.ledger.islands, *(mask.sum(-1, dtype="int32") for mask in masks))

    def __repr__(self) -> str:
        return describe_state(self, Kind.NAMES, details=False).text()

    def _repr_html_(self) -> str:
        return describe_state(self, Kind.NAMES, details=True).html()


_TABLES = ("bodies", "colliders", "bvh", "pairs", "backlog", "multibody", "sites", "soft", "geoms", *ACTUATION_TABLES)


def batch_shape(state: State) -> tuple[int, ...]:
    """Returns the shape of the world axes, which is () for a single world."""
    return state.steps.shape


def pool_of(state: State, mode: Mode) -> Pool:
    """Describes all worlds of a state as one pool."""
    sizes = state.bodies.mass.shape[-1], state.colliders.kind.shape[-1]
    return Pool(mode, math.prod(batch_shape(state)), *sizes, TRIANGLES if has_meshes(state.static.geometries) else 1)


def geometry_of(state: State) -> GeometryContext:
    """Returns the kinds of shape and the assets that geometry code needs for a state."""
    return GeometryContext(state.static.geometries, state.static.assets)


def has_parts(state: State) -> bool:
    """Returns whether colliders have rows of their own, as with compound shapes, hulls or meshes."""
    return state.colliders.body is not None


def has_joints(state: State) -> bool:
    return state.multibody is not None and state.multibody.joints.kind.size > 0


def has_articulations(state: State) -> bool:
    return state.multibody is not None and state.multibody.articulations.alive.size > 0


def has_compliant_chains(state: State) -> bool:
    return state.multibody.axes.compliance is not None and state.multibody.chains.closed.size > 0


def has_soft(state: State) -> bool:
    return state.soft is not None


def _unread_tables(state: State) -> list[str]:
    return ["sites"] if state.static.stepped_actuators else ["sites", "actuators"]


def stepped_part(state: State) -> State:
    """Strips what a step does not read, so that it causes no compilation. Only hooks read `user`."""
    static, user = state.static, jax.tree.map(jnp.asarray, state.user) if state.static.hooks.names else None
    for leaf in jax.tree.leaves(user):
        if leaf.shape[: len(batch_shape(state))] != batch_shape(state):
            raise ValueError(f"state.user must have the world axes {batch_shape(state)} first, got shape {leaf.shape}")
    soft = static.soft._replace(bodies=tuple(body._replace(slot=-1) for body in static.soft.bodies))
    static = dataclasses.replace(static, names=(), joint_names=(), site_names=(), soft=soft)
    static = dataclasses.replace(static, geom_names=(), visuals=NO_VISUALS)
    return dataclasses.replace(state, static=static, user=user, shapes={}, **dict.fromkeys(_unread_tables(state)))  # type: ignore[arg-type]


def on_stepped_part(function: Callable[[State], State], state: State) -> State:
    """Applies a function to the `stepped_part` of a state, and puts the rest back."""
    rest = {name: getattr(state, name) for name in ("static", "user", "shapes", *_unread_tables(state))}
    return dataclasses.replace(function(stepped_part(state)), **rest)


def check_state(state: Any) -> None:
    """Raises unless this is a `State` whose writable fields have the right shapes."""
    if not isinstance(state, State):
        hint = " Call scene.build() first." if hasattr(state, "build") else ""
        raise TypeError(f"state must be a State, got {type(state).__name__}.{hint}")
    batch, slots = batch_shape(state), state.bodies.alive.shape[-1]
    shapes = {"position": (3,), "orientation": (4,), "velocity": (3,), "angular_velocity": (3,), "mass": ()}
    expected = [
        (f"bodies.{name}", getattr(state.bodies, name), (*batch, slots, *shape)) for name, shape in shapes.items()
    ]
    for name, leaf, shape in (*expected, ("gravity", state.gravity, (*batch, 3)), ("dt", state.dt, batch)):
        try:
            chex.assert_shape(leaf, shape)
        except AssertionError:
            remedy = "To give worlds different values, replicate() the state first, or map that field with jax.vmap."
            raise ValueError(f"state.{name} has shape {leaf.shape}, but this state needs {shape}. {remedy}") from None


def flattened(state: State) -> State:
    """Merges all worlds into one pool: tables get one row axis, and everything else one world axis."""
    batch = batch_shape(state)

    def merge(axes: int, tree: Any) -> Any:
        return jax.tree.map(lambda x: x.reshape(math.prod(x.shape[:axes]), *x.shape[axes:]), tree)

    tables = {name: merge(len(batch) + 1, getattr(state, name)) for name in _TABLES}
    return dataclasses.replace(merge(len(batch), state), **tables)


def shaped_like(flat: T, like: T) -> T:
    """Reshapes each leaf to that of `like`, which undoes `flattened`."""
    return jax.tree.map(lambda new, old: new.reshape(old.shape), flat, like)


def with_user(state: State, user: Any) -> State:
    return dataclasses.replace(state, user=user)


def with_bodies(state: State, **changes: Any) -> State:
    return state.replace(bodies=state.bodies.replace(**changes))


def with_pairs(state: State, **changes: Any) -> State:
    return state.replace(pairs=state.pairs.replace(**changes))


def with_ledger(state: State, **changes: Any) -> State:
    return state.replace(ledger=state.ledger.replace(**changes))


def with_multibody(state: State, **changes: dict[str, Any]) -> State:
    """Replaces columns in the tables of joints. `changes` holds the new columns of each table."""
    return state.replace(
        multibody=state.multibody.replace(**{n: vars(state.multibody)[n].replace(**x) for n, x in changes.items()})
    )


def with_soft(state: State, **changes: dict[str, Any]) -> State:
    """Replaces columns in the tables of soft bodies. `changes` holds the new columns of each table."""
    return state.replace(soft=state.soft.replace(**{n: vars(state.soft)[n].replace(**x) for n, x in changes.items()}))


def with_fault(state: State, bit: Status, happened: Array, body: Any = -1) -> State:
    """Sets a status bit in the worlds where it happened, and notes the first time."""
    first = happened & ~has(state.status, int(bit))
    here = first[..., None] & np.array([b is bit for b in Status]).reshape((1,) * first.ndim + (-1,))
    body = jnp.broadcast_to(jnp.asarray(body, "int32"), first.shape)
    faults = Faults(
        jnp.where(here, state.steps[..., None], state.faults.step), jnp.where(here, body[..., None], state.faults.body)
    )
    return state.replace(status=state.status | happened.astype("int32") * int(bit), faults=faults)


def pair_capacity(state: State) -> int:
    """Returns the number of rows of the pair table in each world."""
    return state.pairs.flags.size // state.steps.size
