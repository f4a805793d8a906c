"""Makes a `State` from the user's data alone. Every cache starts empty, and the first step fills it."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxsleep._collision.tree import EMPTY, Levels
from jaxsleep._constants import PAIRS_PER_BODY
from jaxsleep._edits.arguments import Values, namespace
from jaxsleep._edits.rows import COLLIDER
from jaxsleep._records import Anchor, Load, Manifold
from jaxsleep._sleep.notice import fingerprint, settings
from jaxsleep._state import Bodies, Colliders, Faults, Ledger, Pairs, State, Tree
from jaxsleep._status import Status


def default_pairs(slots: int) -> int:
    return max(1, min(slots * (slots - 1) // 2, PAIRS_PER_BODY * slots))


def blank_pairs(count: int, dtype: Any) -> Pairs:
    def zeros(*shape: int, dtype: Any = dtype) -> Any:
        return np.zeros((count, *shape), dtype)

    return Pairs(
        bodies=zeros(2, dtype="int32"),
        flags=zeros(dtype="uint8"),
        flipped=zeros(dtype=bool),
        colour=zeros(dtype="int8") - 1,
        manifold=zeros(Manifold.size()),
        anchor=zeros(Anchor.size()),
        impact_time=zeros(),
        warm=zeros(Load.size()),
        load=zeros(Load.size()),
        free=zeros(dtype="int32") + np.arange(count, dtype="int32"),
    )


def blank_tree(slots: int, dtype: Any) -> Tree:
    arrays: Values = {name: np.arange(slots, dtype="int32") for name in ("order", "place")}
    arrays |= {
        "nodes": np.full((Levels.of(slots).nodes, 6), EMPTY, dtype),
        "paired_box": np.full((slots, 6), EMPTY, dtype),
    }
    return Tree(**arrays, paired_dynamic=np.zeros(slots, bool))  # type: ignore[arg-type]


def tables_of(rows: Values) -> tuple[Bodies, Colliders]:
    rows = {"generation": np.zeros(len(rows["mass"]), "int32")} | rows
    rows["seen"] = fingerprint(jax.lax.stop_gradient(rows) if namespace(rows) is not np else rows, namespace(rows))
    colliders = Colliders(**{field: rows[name] for name, field in COLLIDER.items()})
    return Bodies(**{name: x for name, x in rows.items() if name not in COLLIDER}), colliders


def assemble(rows: Values, pairs: int, **world: Any) -> State:
    """`world` gives `gravity`, `dt`, `sleep`, `shapes` and `static`."""
    slots, dtype = len(rows["mass"]), rows["mass"].dtype
    bodies, colliders = tables_of(rows)
    zero: Any = np.int32(0)
    ledger: Values = {"seen": None, "time_residual": np.zeros((), dtype), "paused": np.False_}
    state = State(
        bodies=bodies,
        colliders=colliders,
        tree=blank_tree(slots, dtype),
        pairs=blank_pairs(pairs, dtype),
        ledger=Ledger(
            pairs=zero,
            pair_reach=zero,
            pairs_lost=zero,
            awake_bodies=zero,
            islands=zero,
            tree_moves=zero + slots,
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
