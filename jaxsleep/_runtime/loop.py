"""Implements `for_each`, the differentiable loop. Each chunk gathers rows, runs a kernel and scatters the results.

JAX has no reverse mode for a loop with a dynamic trip count. So the forward pass records on a tape the rows that it
reads from tables that will still change, and the VJP replays the chunks from last to first. Tables that do not change
again are saved once.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxsleep._runtime import lanes
from jaxsleep._runtime.access import Block, Index, add, add_by_lane, lane_axis, or_zero, put, scratch, take
from jaxsleep._runtime.kernel import Groups, Kernel, Names, floats, merged
from jaxsleep._runtime.lists import Rows, count_chunks, count_up

Extents = dict[str, Array]


class Visit(NamedTuple):
    """Says what one chunk works on."""

    rows: dict[str, Index]  # the rows of each group of tables
    lane: dict[str, Array] | None = None  # a group of (lane,) values without derivatives
    branch: Array | None = None  # which prologue to run


class Pass(struct.PyTreeNode):
    """Describes one loop of a kernel over chunks. No two lanes of a chunk may overwrite the same row."""

    kernel: Kernel = struct.field(pytree_node=False)
    # Maps (context, chunk, number of earlier runs of the pass) to a visit. Traced values must come from the context.
    locate: Callable[[Any, Array, Array], Visit] = struct.field(pytree_node=False)
    context: Any
    chunks: Array
    limit: int = struct.field(pytree_node=False)  # static bound on `chunks`, which sizes the tape
    # Each chunk runs one of these first. They all read the same tables, and return one more group for the kernel.
    prologues: tuple[Kernel, ...] = struct.field(pytree_node=False, default=())
    dense: bool = struct.field(pytree_node=False, default=False)  # it runs `limit` chunks; see `Rows`
    # An accelerator runs exactly so many chunks unless there are more, so those past the end must change nothing.
    usual: int = struct.field(pytree_node=False, default=0)
    light: bool = struct.field(pytree_node=False, default=False)  # compiling it twice is worth saving a wait
    grain: int = struct.field(pytree_node=False, default=0)  # see `count_up`
    clashes: bool = struct.field(pytree_node=False, default=False)  # several lanes may add to one row
    # Further names for groups, as (alias, group), so that a kernel can address other rows of the same tables.
    aliases: tuple[tuple[str, str], ...] = struct.field(pytree_node=False, default=())

    @classmethod
    def over(cls, listed: Rows, kernel: Kernel, locate: Any, context: Any, **options: Any) -> "Pass":
        """Makes a pass with one chunk for each of a list."""
        return cls(kernel, locate, context, listed.chunks, listed.limit, dense=listed.dense, **options)

    def only_first(self, chunks: Array) -> "Pass":
        return self.replace(chunks=chunks, dense=False, usual=0)

    def without_first(self, chunks: Array) -> "Pass":
        locate = self.locate
        return self.only_first(self.chunks - chunks).replace(
            locate=lambda context, k, turn: locate(context[0], context[1] + k, turn), context=(self.context, chunks)
        )

    def only_if(self, condition: Array) -> "Pass":
        """Returns a pass that runs no chunks unless the condition holds."""
        return self.only_first(jnp.where(condition, self.chunks, 0))

    @property
    def trips(self) -> Any:
        return self.limit if self.dense else self.chunks

    @property
    def reads(self) -> Names:
        return self.kernel.reads + (self.prologues[0].reads if self.prologues else ())

    @property
    def changes(self) -> Names:
        return self.kernel.writes + self.kernel.adds

    def resolved(self, names: Names) -> Names:
        return tuple((dict(self.aliases).get(key, key), name) for key, name in names)

    def view(self, groups: Groups) -> Groups:
        """Returns the groups under their aliases too."""
        return groups | {alias: groups[key] for alias, key in self.aliases if key in groups}


class Rounds(struct.PyTreeNode):
    """Repeats a sequence of passes, or of nested `Rounds`, `count` times."""

    count: int = struct.field(pytree_node=False)
    work: tuple["Pass | Rounds", ...]
    # This traced flag skips all rounds if it is false. It is read only if nested or with `continues`, which decides
    # about the first round too if there is no flag.
    needed: Any = None
    # This predicate of the context and the changed tables decides whether another round runs, so `count` is only a
    # bound.
    continues: Callable[[Any, Groups], Array] | None = struct.field(pytree_node=False, default=None)
    context: Any = None
    # If nested, this is the count after the first outer round.
    later: int | None = struct.field(pytree_node=False, default=None)
    # Each round overwrites all that the one before has computed, apart from choices without derivatives. So only the
    # last is taped, and its passes are told the number of the round. It must be nested, and have `continues`.
    afresh: bool = struct.field(pytree_node=False, default=False)
    # So many rounds run before `continues` is asked. Those that it would have spared must change nothing.
    usual: int = struct.field(pytree_node=False, default=0)
    # If nested and not `needed`, this part of the work runs instead, without a tape.
    otherwise: tuple["Pass | Rounds", ...] | None = None

    def iterations(self, outer: Any) -> Any:
        """Returns how many rounds it tapes in total during `outer` rounds of the enclosing loop."""
        if self.afresh:
            return outer
        return self.count + (outer - 1) * (self.count if self.later is None else self.later)

    def within(self, outer: Array) -> tuple[Array, Any]:
        """Returns how many rounds it has run before round `outer` of the enclosing loop, and how many it runs in it."""
        before = jnp.where(outer > 0, self.iterations(outer), 0)
        count = self.count if self.later is None else jnp.where(outer > 0, self.later, self.count)
        return before, count if self.needed is None else jnp.where(self.needed, count, 0)

    @property
    def passes(self) -> list[Pass]:
        return [step for item in self.work for step in (item.passes if isinstance(item, Rounds) else [item])]


def _pick(groups: Groups, names: Iterable[tuple[str, str]]) -> Groups:
    picked: Groups = {}
    for key, name in names:
        if name in groups.get(key, ()):
            picked.setdefault(key, {})[name] = groups[key][name]
    return picked


def _names(groups: Groups) -> Names:
    return tuple((key, name) for key, group in groups.items() for name in group)


def _without(groups: Groups, names: Names) -> Groups:
    return _pick(groups, (name for name in _names(groups) if name not in names))


def _gather(tables: Groups, visit: Visit) -> Groups:
    return {key: {name: take(table, visit.rows[key]) for name, table in group.items()} for key, group in tables.items()}


def _zero_unused(rows: Groups, visit: Visit) -> Groups:
    return {key: {name: or_zero(x, visit.rows[key]) for name, x in group.items()} for key, group in rows.items()}


def _scatter(step: Pass, tables: Groups, visit: Visit, rows: Groups, adds: Names, adder: Any = add) -> Groups:
    """Writes aliases last, since the cotangent of a row that was read under one may join that of an overwritten row."""
    aliases = dict(step.aliases)
    for key, name in sorted(_names(rows), key=lambda name: name[0] in aliases):
        real, write = aliases.get(key, key), adder if (key, name) in adds else put
        tables = merged(tables, {real: {name: write(tables[real][name], visit.rows[key], rows[key][name])}})
    return tables


def _layout(visit: Visit) -> dict[str, int]:
    return {key: lane_axis(index) for key, index in visit.rows.items()}


def _run_prologue(how: Any, step: Pass, visit: Visit, rows: Groups, *more: Groups) -> Groups:
    branches = [functools.partial(how, kernel, _layout(visit)) for kernel in step.prologues]
    return lax.switch(visit.branch, branches, _pick(rows, step.prologues[0].reads), *more)


def _inputs(step: Pass, visit: Visit, rows: Groups) -> Groups:
    rows = (_zero_unused(rows, visit) if step.kernel.whole else rows) | {"lane": visit.lane or {}}
    return rows | _run_prologue(lanes.apply, step, visit, rows) if step.prologues else rows


def _apply(step: Pass, visit: Visit, rows: Groups) -> Groups:
    return lanes.apply(step.kernel, _layout(visit), _pick(_inputs(step, visit, rows), step.kernel.reads))


def _pull_back(step: Pass, visit: Visit, rows: Groups, cotangents: Groups) -> Groups:
    rows = _inputs(step, visit, rows)
    pulled = lanes.pull_back(step.kernel, _layout(visit), _pick(rows, step.kernel.reads), cotangents)
    if not step.prologues:
        return pulled
    more = _run_prologue(lanes.pull_back, step, visit, rows, _pick(pulled, step.prologues[0].writes))
    both = [name for name in _names(more) if name in _names(pulled)]
    return merged(merged(pulled, more), jax.tree.map(lax.add, _pick(pulled, both), _pick(more, both)))


def _changed_by(phases: Sequence[Rounds]) -> Names:
    return tuple(name for phase in phases for step in phase.passes for name in step.resolved(step.changes))


def _touched_by(phases: Sequence[Rounds]) -> Names:
    return tuple(name for phase in phases for step in phase.passes for name in step.resolved(step.reads + step.changes))


def _run_phase(phase: Rounds, tables: Groups, taped: Names) -> tuple[Groups, tuple[list[Any], Any]]:
    """Runs one top-level `Rounds`, and returns `(tables, (tapes, rounds))`.

    Each pass has a tape of the rows that it read from the `taped` tables. The number of rounds is `None` unless it is
    dynamic.
    """

    def blank_tape(item: Pass | Rounds, iterations: int) -> Any:
        if isinstance(item, Rounds):
            inner = [blank_tape(part, item.iterations(iterations)) for part in item.work]
            nested = item.continues is not None and item is not phase
            return (inner, scratch((iterations,), "int32") if taped else None) if nested else inner

        def read(context: Any, tables: Groups) -> Groups:
            return _gather(tables, item.locate(context, jnp.int32(0), jnp.int32(0)))

        wanted = _pick(item.view(_pick(tables, taped)), item.reads)
        rows = jax.eval_shape(read, item.context, wanted) if wanted else {}
        return jax.tree.map(lambda x: scratch((iterations * item.limit, *x.shape), x.dtype), rows)

    def run_chunk(step: Pass, iteration: Array, turn: Array, k: Array, carry: tuple[Groups, Groups]) -> Any:
        changing, tape = carry
        visit, entry = step.locate(step.context, k, turn), Block(iteration * step.limit + k)
        rows = _gather(_pick(step.view(merged(tables, changing)), step.reads), visit)
        tape = jax.tree.map(lambda t, x: put(t, entry, x), tape, _pick(rows, _names(tape)))
        results = _apply(step, visit, rows)
        return _scatter(step, changing, visit, results, step.kernel.adds, add_by_lane if step.clashes else add), tape

    def run_round(rounds: Rounds, first: Any, i: Array, carry: tuple[Groups, list[Any]]) -> tuple[Groups, list[Any]]:
        changing, tapes, iteration = carry[0], [], first if rounds.afresh else first + i
        for item, tape in zip(rounds.work, carry[1], strict=True):
            if isinstance(item, Rounds) and item.otherwise is not None:
                branches = (functools.partial(run_once, work, iteration) for work in (item.work, item.otherwise))
                changing = lax.cond(item.needed, *branches, changing)
            elif isinstance(item, Rounds) and item.continues is not None:
                done, (changing, inner) = run_until(item, item.within(iteration)[0], (changing, tape[0]))
                tape = (
                    inner,
                    put(tape[1], Block(iteration), jnp.minimum(done, 1) if item.afresh else done) if taped else None,
                )
            elif isinstance(item, Rounds):
                before, count = item.within(iteration)
                changing, tape = count_chunks(count, functools.partial(run_round, item, before), (changing, tape))
            else:
                with jax.named_scope(item.kernel.function.__name__):
                    run = functools.partial(run_chunk, item, iteration, i if rounds.afresh else iteration)
                    changing, tape = count_chunks(item.trips, run, (changing, tape), item.grain)
            tapes.append(tape)
        return changing, tapes

    def run_once(work: tuple[Pass | Rounds, ...], iteration: Array, changing: Groups) -> Groups:
        once = Rounds(1, work)
        return run_round(once, iteration, jnp.int32(0), (changing, blank_tape(once, 1)))[0]

    def run_until(rounds: Rounds, first: Any, carry: Any) -> tuple[Array, Any]:
        def run_another(state: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
            assert rounds.continues is not None
            done, carry = state[1] + 1, run_round(rounds, first, *state[1:])
            return (done < rounds.count) & rounds.continues(rounds.context, carry[0]), done, carry

        assert rounds.continues is not None
        needed = rounds.continues(rounds.context, carry[0]) if rounds.needed is None else rounds.needed
        start = needed, jnp.int32(0), carry
        if rounds.usual:
            start = count_up(rounds.usual, lambda _, state: run_another(state), start)
        return lax.while_loop(lambda state: state[0], run_another, start)[1:]

    start, done = (_pick(tables, _changed_by([phase])), blank_tape(phase, 1)), None
    if phase.continues is None:
        changing, tapes = count_chunks(phase.count, functools.partial(run_round, phase, 0), start)
    else:
        done, (changing, tapes) = run_until(phase, 0, start)
    return merged(tables, changing), (tapes, done)


def _forward(phases: Sequence[Rounds], tables: Groups, record: bool = False) -> Any:
    tapes = []
    for i, phase in enumerate(phases):
        tables, tape = _run_phase(phase, tables, _changed_by(phases[i:]) if record else ())
        tapes.append(tape)
    changed = _pick(tables, _changed_by(phases))
    return (changed, (phases, tables, tapes)) if record else changed


def _reverse_phase(phase: Rounds, final: Groups, tapes: list[Any], done: Any, cotangents: Groups) -> Groups:
    """Pulls the cotangents back through one top-level `Rounds`, by replaying its chunks in reverse order."""

    def reverse_chunk(step: Pass, tape: Groups, iteration: Array, i: Array, cotangents: Groups) -> Groups:
        k, writes = step.trips - 1 - i, step.kernel.writes
        visit, entry = step.locate(step.context, k, iteration), Block(iteration * step.limit + k)
        rows = _gather(_without(_pick(step.view(final), step.reads), _names(tape)), visit)
        rows = merged(rows, jax.tree.map(lambda t: take(t, entry), tape))
        # A dropped write has no cotangent, but the clamped gather would give it that of the last row.
        incoming = _zero_unused(_gather(_pick(step.view(cotangents), step.changes), visit), visit)
        cleared = _without(_pick(incoming, writes), step.reads)
        pulled = _pick(_pull_back(step, visit, rows, incoming), _names(step.view(cotangents)))
        # The cotangent of an overwritten row is replaced by the kernel's VJP. All other rows accumulate it.
        results = merged(jax.tree.map(jnp.zeros_like, cleared), pulled)
        return _scatter(step, cotangents, visit, results, _names(_without(pulled, writes)))

    def reverse_round(rounds: Rounds, tapes: list[Any], last: Any, i: Array, cotangents: Groups) -> Groups:
        iteration = last - i
        for item, tape in reversed(list(zip(rounds.work, tapes, strict=True))):
            if isinstance(item, Rounds):
                before, count = item.within(iteration)
                if item.continues is not None:
                    tape, count = tape[0], take(tape[1], Block(iteration))
                cotangents = count_chunks(
                    count, functools.partial(reverse_round, item, tape, before + count - 1), cotangents
                )
            else:
                with jax.named_scope(f"{item.kernel.function.__name__}_reverse"):
                    reverse = functools.partial(reverse_chunk, item, tape, iteration)
                    cotangents = count_chunks(item.trips, reverse, cotangents)
        return cotangents

    count = phase.count if done is None else done
    reverse = functools.partial(reverse_round, phase, tapes, count - 1)
    return merged(cotangents, count_chunks(count, reverse, _pick(cotangents, _touched_by([phase]))))


def _backward(saved: Any, cotangents: Groups) -> tuple[None, None, Groups]:
    extents, (phases, final, tapes) = saved

    def blank(key: str, x: Array) -> Array:
        return scratch(x.shape, x.dtype, extents[key]) if key in extents else jnp.zeros_like(x)

    zeros = {key: {name: blank(key, x) for name, x in group.items()} for key, group in floats(final).items()}
    cotangents = merged(zeros, floats(cotangents))
    for phase, (tape, done) in reversed(list(zip(phases, tapes, strict=True))):
        cotangents = _reverse_phase(phase, final, tape, done, cotangents)
    return None, None, merged(jax.tree.map(lambda _: None, final), _lasting(cotangents, extents))


def _lasting(groups: Groups, extents: Extents) -> Groups:
    return {key: group for key, group in groups.items() if key not in extents}


def _run(phases: Sequence[Rounds], extents: Extents, tables: Groups) -> Groups:
    return _lasting(_forward(phases, tables), extents)


def _record(phases: Sequence[Rounds], extents: Extents, tables: Groups) -> tuple[Groups, Any]:
    changed, saved = _forward(phases, tables, record=True)
    return _lasting(changed, extents), (extents, saved)


_taped = jax.custom_vjp(_run)
_taped.defvjp(_record, _backward)


def for_each(work: Sequence[Pass | Rounds], tables: Groups, extents: Extents, *, taped: bool) -> Groups:
    """Runs the passes and rounds in order, and returns the tables that they changed. `taped` enables the VJP.

    The groups in `extents` are scratch tables, of which only so many rows and the last are used. They start as
    constants and are not returned, so their cotangents cost no more than those rows.

    One call for a whole stage is cheaper to differentiate than several, each of which initialises its own cotangents.
    """
    phases = tuple(item if isinstance(item, Rounds) else Rounds(1, (item,)) for item in work)
    tables = _pick(tables, _touched_by(phases))
    return (_taped if taped else _run)(lax.stop_gradient(phases), extents, tables)
