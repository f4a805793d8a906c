"""Differentiates a run of steps: it takes them again to fill a tape, and then replays each from that.

The tape and the replays hold only the first rows of each world's pair table, as many as the run has used. A group of
worlds is differentiated through all its steps before the next, so its tape and its cotangents stay in the cache.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array, lax

from jaxsleep._pipeline.features import features_of
from jaxsleep._pipeline.replay import Decisions, replay
from jaxsleep._pipeline.simulate import advance_clock, begin, simulate
from jaxsleep._runtime.kernel import is_float
from jaxsleep._runtime.lists import arange, when
from jaxsleep._runtime.pool import Mode, Pool
from jaxsleep._runtime.primitives.shrink import with_shrunk_size
from jaxsleep._sleep.islands import anything_to_do
from jaxsleep._sleep.reached import reached_islands
from jaxsleep._state.state import State, pair_capacity

_Leaves = dict[int, Array]  # some leaves of a state, by their numbers


class Extent(NamedTuple):
    """Gives the size of a run."""

    steps: Any
    rows: Any  # the pairs of a world; in native code, a named size that shrinks to `pair_reach`
    pair_reach: Array  # the largest at its end


class _Tape(NamedTuple):
    """Has a row for each step."""

    starts: _Leaves  # those that steps change
    decided: Decisions


def _floats(worlds: State) -> _Leaves:
    return {i: x for i, x in enumerate(jax.tree.leaves(worlds)) if is_float(x)}


def _with_leaves(worlds: State, new: _Leaves) -> State:
    leaves, structure = jax.tree.flatten(worlds)
    return jax.tree.unflatten(structure, [new.get(i, x) for i, x in enumerate(leaves)])


def _first_rows(pool: Pool, rows: Any, table: Array) -> Array:
    return lax.collapse(lax.slice_in_dim(pool.by_world(table), 0, rows, axis=1), 0, 2)


def _narrowed(worlds: State, cut: Callable[[Array], Array]) -> State:
    return worlds.replace(pairs=jax.tree.map(cut, worlds.pairs))


def _record(worlds: State, pool: Pool, steps: Any, cut: Callable[[Array], Array]) -> _Tape:
    pool = dataclasses.replace(pool, mode=Mode(pool.mode.native, records=True))

    def run(carry: tuple[State, Decisions]) -> tuple[State, Decisions]:
        after, decided = simulate(carry[0], pool)
        return after, decided.narrowed(cut)

    def one_step(before: State, k: Array) -> tuple[State, _Tape]:
        """Ends step k − 1 and begins step k. Outputs are written last, so an earlier state would need a copy."""
        idle = Decisions.idle(before).narrowed(cut)
        after, decided = when((k > 0) & anything_to_do(before, pool), run, (before, idle))
        after = begin(when(k > 0, lambda worlds: advance_clock(worlds, pool), after), pool, k == 0)
        leaves = zip(*map(jax.tree.leaves, (before, after, _narrowed(after, cut))), strict=True)
        # A replay takes the snapshots that it reads.
        starts = {i: x for i, (old, new, x) in enumerate(leaves) if new is not old and x is not after.bodies.snapshot}
        return after, _Tape(starts, decided)

    tape = lax.scan(one_step, worlds, arange(steps + 1))[1]
    return _Tape(*(jax.tree.map(lambda x, i=i: lax.slice_in_dim(x, i, i + steps), part) for i, part in enumerate(tape)))


def _reached(worlds: State, pool: Pool, vector: _Leaves, reverse: bool) -> Array:
    """Marks the sleepers that a vector reaches. In a second derivative, so does the tangent of that vector."""

    def find(worlds: State, vector: _Leaves) -> Array:
        plain = dataclasses.replace(pool, mode=Mode(pool.mode.native))
        return reached_islands(worlds, plain, features_of(worlds), _with_leaves(worlds, vector), reverse)

    def find_both(primals: Any, tangents: Any) -> tuple[Array, Any]:
        found = find(*primals) | find(primals[0], tangents[1])
        return found, jax.custom_derivatives.zero_from_primal(found, symbolic_zeros=False)

    differentiable = jax.custom_jvp(find)
    differentiable.defjvp(find_both)
    return differentiable(worlds, vector)


def _through_step(first: State, pool: Pool, reverse: bool, vector: _Leaves, entry: _Tape) -> _Leaves:
    """Pushes a tangent through one step, or pulls a cotangent back."""
    pool = dataclasses.replace(pool, mode=Mode(pool.mode.native, derivative=True, taped=reverse))
    worlds = _with_leaves(first, entry.starts)
    reached = _reached(worlds, pool, vector, reverse)

    def through(stage: Callable[[State], State], vector: _Leaves) -> _Leaves:
        def of_floats(x: _Leaves) -> _Leaves:
            return _floats(stage(_with_leaves(worlds, x)))

        x = _floats(worlds)
        return jax.vjp(of_floats, x)[1](vector)[0] if reverse else jax.jvp(of_floats, (x,), (vector,))[1]

    moved = functools.partial(through, lambda worlds: replay(worlds, pool, entry.decided, reached))
    # The clock reads nothing that a replay changes, so their order does not matter.
    return through(
        lambda worlds: advance_clock(worlds, pool), when((entry.decided.visited | reached).any(), moved, vector)
    )


def differentiate(worlds: State, pool: Pool, extent: Extent, vector: State, reverse: bool) -> State:
    """Returns the tangent after the run, or in `reverse` the cotangent before it. Only its floats have a meaning."""
    rows = jax.core.min_dim(extent.rows, pair_capacity(worlds))
    cut = functools.partial(_first_rows, pool, rows)

    @jax.custom_jvp
    def tape_of(worlds: State) -> _Tape:
        return _record(worlds, pool, extent.steps, cut)

    @tape_of.defjvp
    def tape_and_tangents(primals: tuple[State], tangents: tuple[State]) -> tuple[_Tape, _Tape]:
        """Serves second derivatives. The steps that `_record` takes would give a sleeper no tangent."""
        first, tape = _narrowed(primals[0], cut), tape_of(*primals)
        moved = _floats(_narrowed(_with_leaves(primals[0], _floats(tangents[0])), cut))
        moved = lax.scan(lambda v, entry: (_through_step(first, pool, False, v, entry), v), moved, tape)[1]
        zeros = jax.custom_derivatives.zero_from_primal(tape, symbolic_zeros=False)
        return tape, zeros._replace(starts={i: moved.get(i, x) for i, x in zeros.starts.items()})

    def written_back(table: Array, first_rows: Array) -> Array:
        first_rows = first_rows.reshape(pool.worlds, rows, *table.shape[1:])
        return lax.collapse(lax.dynamic_update_slice_in_dim(pool.by_world(table), first_rows, 0, 1), 0, 2)

    def run(floats: _Leaves) -> _Leaves:
        def one_step(moved: _Leaves, entry: _Tape) -> tuple[_Leaves, None]:
            return _through_step(first, pool, reverse, moved, entry), None

        first, whole = _narrowed(worlds, cut), _with_leaves(worlds, floats)
        moved = lax.scan(one_step, _floats(_narrowed(whole, cut)), tape_of(worlds), reverse=reverse)[0]
        result = _with_leaves(first, moved)
        return _floats(result.replace(pairs=jax.tree.map(written_back, whole.pairs, result.pairs)))

    return _with_leaves(vector, with_shrunk_size(extent.rows, extent.pair_reach, run, _floats(vector)))
