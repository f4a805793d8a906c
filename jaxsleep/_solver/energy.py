"""Removes any kinetic energy that the contacts added in the substeps.

Sweeps that have not converged can add some: where friction jams, or where a spring pushes out a wedged body. So the
solver reports how much kinetic energy each body gained beyond the work of its forces. Where a connected component of
the contact graph has gained in total, its velocities are scaled back. Joints, soft bodies and moving obstacles do work,
so their components are exempt.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxsleep._runtime.access import add, only, put, take, used
from jaxsleep._runtime.graph.union_find import components
from jaxsleep._runtime.kernel import Groups
from jaxsleep._runtime.lists import Rows, arange, when
from jaxsleep._runtime.math import columns, dot, maximum, nonzero, ratio, root, select, symmetric, unrotate, vec
from jaxsleep._runtime.pool import Pool
from jaxsleep._state.active import Active, has_end_in, holds, pair_ends, with_ends
from jaxsleep._state.geoms import are_compliant, has_compliance
from jaxsleep._state.records import Material
from jaxsleep._state.state import State, with_bodies


def _terms(body: Any) -> Groups:
    """Returns a body's terms of its component's mass M, momentum P, and twice its kinetic energy E."""
    # (m, m v, m |v|² + ωᵀ I ω)
    spin = unrotate(body.orientation, body.angular_velocity)
    square = dot(body.velocity, body.velocity) + dot(spin, symmetric(body.inertia) @ spin)
    return {"lane": {"sums": vec(body.mass, *body.velocity * body.mass, square * body.mass)}}


def _scaled(body: Any, component: Any) -> Groups:
    """Scales a body's velocities to remove its component's excess. One that touches no obstacle keeps its momentum."""
    # With the mean velocity c = P / M, or c = 0 on an obstacle:
    #   s = √max(0, 1 − 2 excess / (2 E − c·P)),  v ← c + s (v − c),  ω ← s ω
    mean = select(component.grounded, 0 * body.velocity, component.sums[1:4] * ratio(1.0, component.sums[0]))
    scale = root(maximum(1 - ratio(2 * component.excess, component.sums[4] - dot(mean, component.sums[1:4])), 0.0))
    return {
        "lane": {"velocity": mean + (body.velocity - mean) * scale, "angular_velocity": body.angular_velocity * scale}
    }


def _exempt(worlds: State, pool: Pool, active: Active, solved: Rows) -> tuple[Array, Array]:
    """Marks the bodies on which something else may do work, and those that a contact with an obstacle acts on."""
    bodies, pairs = worlds.bodies, worlds.pairs

    def mark(rows: Array, masks: tuple[Array, Array]) -> tuple[Array, Array]:
        ends = pair_ends(pool, pairs.bodies, rows)
        fixed, speeds = ~take(bodies.mobile, ends), bodies.rows(ends, "velocity", "angular_velocity").values()
        driven = (fixed & nonzero([columns(x) for x in speeds])).any(0)
        if pairs.material is not None:
            driven |= nonzero(Material.unpack(columns(take(pairs.material, rows))).velocity)
        if has_compliance(worlds):  # its springs store energy
            driven |= are_compliant(worlds, pool, rows)
        return put(masks[0], only(driven[None], ends), True), put(masks[1], only(fixed.any(0)[None], ends), True)

    driven, grounded = solved.fold(mark, (jnp.zeros(pool.size, bool), jnp.zeros(pool.size, bool)))
    others = with_ends(worlds, pool, active.edges)
    for proxies in active.features.proxies(worlds):
        listed = active.pairs.filter(functools.partial(has_end_in, worlds, pool, proxies))
        others.append((listed, functools.partial(pair_ends, pool, pairs.bodies)))
        driven |= proxies

    def mark_ends(ends_of: Callable[[Array], Array], rows: Array, mask: Array) -> Array:
        return put(mask, ends_of(rows), True)

    for listed, ends_of in others:
        driven = listed.fold(functools.partial(mark_ends, ends_of), driven)
    return driven, grounded


def remove_gains(worlds: State, pool: Pool, active: Active, moving: Array, excess: Array) -> State:
    """Scales back the components whose bodies have a positive total `excess`, in joules. This has no derivative."""
    if pool.mode.derivative:
        return worlds
    bodies, free = worlds.bodies, moving & worlds.bodies.mobile

    def joined(rows: Array) -> Array:
        ends = pair_ends(pool, worlds.pairs.bodies, rows)
        return only(holds(free, ends).all(0)[None], ends)

    def remove(motion: dict[str, Array]) -> dict[str, Array]:
        listed = active.bodies.filter(lambda rows: take(free, rows))
        solved = active.pairs.filter(lambda rows: take(worlds.pairs.colour, rows) >= 0)
        label, (driven, grounded) = (
            components(arange(pool.size), listed, [(solved, joined)]),
            _exempt(worlds, pool, active, solved),
        )

        def label_of(rows: Array) -> Array:
            return only(used(rows), take(label, rows))

        def sum_gains(rows: Array, gains: Array) -> Array:
            return add(gains, label_of(rows), jnp.where(take(driven, rows), -jnp.inf, take(excess, rows)))

        def total(rows: Array, component: tuple[Array, Array]) -> tuple[Array, Array]:
            body = bodies.rows(rows, "mass", "inertia", "orientation") | {n: take(x, rows) for n, x in motion.items()}
            sums = add(component[0], label_of(rows), pool.lanes(_terms, body=body)["sums"])
            return sums, put(component[1], only(take(grounded, rows), label_of(rows)), True)

        def scale(rows: Array, motion: dict[str, Array]) -> dict[str, Array]:
            component = {
                name: take(x, label_of(rows))
                for name, x in (("excess", gains), ("sums", sums), ("grounded", on_obstacle))
            }
            new = pool.lanes(_scaled, body={name: take(x, rows) for name, x in motion.items()}, component=component)
            return {name: put(x, rows, new[name]) for name, x in motion.items()}

        gains = listed.fold(sum_gains, jnp.zeros_like(excess))
        gaining = listed.filter(lambda rows: take(gains, label_of(rows)) > 0)
        sums, on_obstacle = gaining.fold(total, (jnp.zeros((pool.size, 5), excess.dtype), jnp.zeros(pool.size, bool)))
        return gaining.fold(scale, motion)

    needed = (free & (excess > 0)).any()
    return with_bodies(worlds, **when(needed, remove, bodies.pick("velocity", "angular_velocity")))
