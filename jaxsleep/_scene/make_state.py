"""Makes a `State` from the user's data alone. Every cache starts empty, and the first step fills it."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxsleep._base.constants import BACKLOG, PAIRS_PER_BODY, TRIANGLES
from jaxsleep._base.status import Status
from jaxsleep._collision.dynamic_bvh import REBUILD_MOVES, Levels
from jaxsleep._collision.filters import filter_words
from jaxsleep._geometry.bvh import EMPTY
from jaxsleep._geometry.kinds import has_meshes
from jaxsleep._sleep.detect_writes import fingerprint, settings
from jaxsleep._state.arguments import Values, namespace
from jaxsleep._state.bodies import Bodies, Colliders
from jaxsleep._state.compliance import Geoms
from jaxsleep._state.joints import Multibody
from jaxsleep._state.records import CachedPose, Load, Manifold, Material
from jaxsleep._state.state import DynamicBVH, Faults, Ledger, Pairs, State, Static


def default_pairs(colliders: int, meshes: int) -> int:
    """Returns the default capacity of the pair table.

    `meshes` is the number of mesh colliders. At most two count, for a shape that lies on the seam between them.
    """
    convex = max(1, min(colliders * (colliders - 1) // 2, PAIRS_PER_BODY * colliders))
    return convex + (TRIANGLES - 1) * colliders * min(meshes, 2)


def blank_pairs(count: int, dtype: Any, static: Static, parts: bool) -> Pairs:
    """Makes a pair table whose rows are all free."""

    def zeros(*shape: int, dtype: Any = dtype) -> Any:
        return np.zeros((count, *shape), dtype)

    meshes = has_meshes(static.geometries)
    return Pairs(
        bodies=zeros(2, dtype="int32"),
        flags=zeros(dtype="uint8"),
        flipped=zeros(dtype=bool),
        colour=zeros(dtype="int8") - 1,
        manifold=zeros(Manifold.size()),
        anchor=zeros(CachedPose.size()),
        impact_time=zeros(),
        torque=zeros(3),
        firmness=zeros(),
        warm=zeros(Load.size()),
        load=zeros(Load.size()),
        free=zeros(dtype="int32") + np.arange(count, dtype="int32"),
        past=zeros(dtype="uint8"),
        past_bodies=zeros(2, dtype="int32"),
        colliders=zeros(2, dtype="int32") if parts else None,
        material=zeros(Material.size()) if parts or static.hooks.names else None,
        triangle=zeros(dtype="int32") if meshes else None,
        siblings=zeros(TRIANGLES, dtype="int32") - 1 if meshes else None,
    )


def blank_backlog(colliders: int, pairs: int) -> np.ndarray:
    """Makes an empty backlog, which holds the overlapping pairs that find no row in the pair table."""
    return np.zeros((max(1, min(colliders * (colliders - 1) // 2, BACKLOG * pairs)), 2), "int32")


def blank_bvh(colliders: int, dtype: Any, multibody: Multibody | None, geoms: Geoms | None) -> DynamicBVH:
    """Makes a dynamic BVH whose AABBs are all empty."""
    arrays: Values = {name: np.arange(colliders, dtype="int32") for name in ("order", "place")}
    arrays |= {
        "nodes": np.full((Levels.of(colliders).nodes, 6), EMPTY, dtype),
        "paired_box": np.full((colliders, 6), EMPTY, dtype),
    }
    return DynamicBVH(**arrays, paired_filter=np.zeros((colliders, filter_words(multibody, geoms)), "uint32"))  # type: ignore[arg-type]


def bodies_of(rows: Values) -> Bodies:
    """Makes the body table from its rows, with the fingerprint by which a step detects writes."""
    rows = {"generation": np.zeros(len(rows["mass"]), "int32")} | rows
    seen = fingerprint(jax.lax.stop_gradient(rows) if namespace(rows) is not np else rows, namespace(rows))
    return Bodies(**rows, seen=seen)


def assemble(rows: Values, colliders: Values, pairs: int, chosen: bool, **world: Any) -> State:
    """Makes a `State` with empty caches from the rows of its bodies and colliders.

    `world` gives `gravity`, `dt`, `sleep`, `shapes` and `static`, and may give any optional table.
    `chosen` says whether the user chose the number of pairs.
    """
    count, dtype = len(colliders["kind"]), rows["mass"].dtype
    zero: Any = np.int32(0)
    ledger: Values = {"seen": None, "time_residual": np.zeros((), dtype), "paused": np.False_, "eventful": np.False_}
    ledger["chosen"] = np.bool_(chosen)
    state = State(
        bodies=bodies_of(rows),
        colliders=Colliders(**colliders),
        bvh=blank_bvh(count, dtype, world.get("multibody"), world.get("geoms")),
        pairs=blank_pairs(pairs, dtype, world["static"], "body" in colliders),
        backlog=blank_backlog(count, pairs),  # type: ignore[arg-type]
        ledger=Ledger(
            pairs=zero,
            pair_reach=zero,
            backlog=zero,
            pairs_lost=zero,
            awake_bodies=zero,
            islands=zero,
            bvh_moves=zero + REBUILD_MOVES * count,
            **ledger,
        ),
        faults=Faults(*(zero + np.full(len(Status), x, "int32") for x in (0, -1))),
        user=None,
        steps=zero,
        time=ledger["time_residual"],
        status=zero,
        **world,
    )
    seen = settings(state, namespace(world))
    return jax.device_put(dataclasses.replace(state, ledger=dataclasses.replace(state.ledger, seen=seen)))
