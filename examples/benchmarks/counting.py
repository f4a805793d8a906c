"""Runs the accelerators' program on any machine, and counts what it asks of a device.

XLA copies a value to the host for each branch, and for each test of a loop whose trip count is not static. So a loop
that makes three trips *waits* four times. *Work* is the operations of the kernels, times their lanes. A *clash* is an
entry to which one scatter adds several floats, in an order that a GPU leaves undefined.
"""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from jaxsleep._runtime.primitives.make import XLA_PROGRAMS

_MOST_PLACES = 4096
# With fusion, XLA's CPU compiler repeats a kernel's work for each of its results.
_QUICK = {"xla_disable_hlo_passes": "fusion", "xla_backend_optimization_level": 0}
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr", "closed_call": "call_jaxpr"}


class Counts(NamedTuple):
    """Each counter has the places in the source as its keys."""

    waits: collections.Counter[str]
    work: collections.Counter[str]
    clashes: collections.Counter[str]


def function_of(equation: core.JaxprEqn) -> str:
    """Names the innermost function outside the runtime from which an operation comes."""
    frames = (frame for frame in equation.source_info.traceback.frames if "jaxsleep/_runtime" not in frame.file_name)
    return next((frame.function_name.split(".<")[0] for frame in frames if "jaxsleep/_" in frame.file_name), "")


def has_static_count(loop: core.JaxprEqn) -> bool:
    """Recognises `count_up` with a constant count, from which XLA infers the number of trips."""
    (test, *others), start = loop.params["cond_jaxpr"].jaxpr.eqns or [None], loop.invars[loop.params["body_nconsts"]]
    compares = test and not others and test.primitive.name == "lt" and isinstance(test.invars[1], core.Literal)
    return bool(compares) and isinstance(start, core.Literal)


def clashes(inputs: list[Any], params: dict[str, Any]) -> Array:
    """Counts the entries to which a scatter adds several values other than zero."""
    table, indices, values = inputs
    terms = lax.scatter_add_p.bind(jnp.zeros_like(table), indices, (values != 0).astype(table.dtype), **params)
    return (terms > 1).sum(dtype="float32")


class Counter:
    """Interprets jaxprs, and passes an array of counts through their control flow."""

    def __init__(self) -> None:
        self.places: dict[tuple[str, str], int] = {}
        self.scopes = [""]  # the names of the passes being traced

    def tick(self, counts: Array, kind: str, equation: core.JaxprEqn, amount: Any = 1.0) -> Array:
        place = self.scopes[-1] or function_of(equation)
        return counts.at[self.places.setdefault((kind, place), len(self.places))].add(amount)

    def run(self, closed: core.ClosedJaxpr, counts: Array, *arguments: Any) -> tuple[Array, list[Any]]:
        jaxpr = closed.jaxpr
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

        for equation in jaxpr.eqns:
            self.scopes.append(str(equation.source_info.name_stack) or self.scopes[-1])
            counts, results = self.apply(equation, counts, read(equation.invars))
            self.scopes.pop()
            values.update(zip(equation.outvars, results, strict=True))
        return counts, read(jaxpr.outvars)

    def apply(self, equation: core.JaxprEqn, counts: Array, inputs: list[Any]) -> tuple[Array, list[Any]]:
        primitive, params = equation.primitive, equation.params
        if primitive.name == "kernel":
            counts = self.tick(
                counts, "work", equation, float(math.prod(params["lanes"]) * len(params["call"].program.order))
            )
        if primitive.name == "scatter-add" and jnp.issubdtype(inputs[0].dtype, jnp.floating):
            counts = self.tick(counts, "clashes", equation, clashes(inputs, params))
        if primitive in XLA_PROGRAMS:
            program = jax.make_jaxpr(lambda *x: XLA_PROGRAMS[primitive](*x, **params))(*inputs)
            return self.run(program, counts, *inputs)
        if primitive.name in _CALLS:
            return self.run(params[_CALLS[primitive.name]], counts, *inputs)
        if primitive.name == "cond":
            branches = [lambda *x, branch=branch: self.run(branch, *x) for branch in params["branches"]]
            return lax.switch(inputs[0], branches, self.tick(counts, "waits", equation), *inputs[1:])
        if primitive.name == "while":
            return self.loop(equation, counts, inputs)
        if primitive.name == "scan":
            return self.scan(params, counts, inputs)
        results = primitive.bind(*inputs, **params)
        return counts, results if primitive.multiple_results else [results]

    def loop(self, equation: core.JaxprEqn, counts: Array, inputs: list[Any]) -> tuple[Array, list[Any]]:
        params = equation.params
        first, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def tested(counts: Array, carry: list[Any]) -> tuple[Array, Array, list[Any]]:
            counts = counts if has_static_count(equation) else self.tick(counts, "waits", equation)
            counts, (again,) = self.run(params["cond_jaxpr"], counts, *inputs[:first], *carry)
            return again, counts, carry

        def trip(state: tuple[Array, Array, list[Any]]) -> tuple[Array, Array, list[Any]]:
            return tested(*self.run(params["body_jaxpr"], state[1], *inputs[first:last], *state[2]))

        return lax.while_loop(lambda state: state[0], trip, tested(counts, inputs[last:]))[1:]

    def scan(self, params: dict[str, Any], counts: Array, inputs: list[Any]) -> tuple[Array, list[Any]]:
        first, size = params["num_consts"], params["num_carry"]

        def trip(state: tuple[Array, list[Any]], rows: list[Any]) -> tuple[Any, list[Any]]:
            counts, results = self.run(params["jaxpr"], state[0], *inputs[:first], *state[1], *rows)
            return (counts, results[:size]), results[size:]

        start, rows = (counts, inputs[first : first + size]), inputs[first + size :]
        (counts, carry), stacked = lax.scan(trip, start, rows, params["length"], params["reverse"])
        return counts, [*carry, *stacked]


def counted(function: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, Counts]]:
    """Returns a function that runs the accelerators' program, and gives its counts beside its result."""
    counter = Counter()

    @functools.partial(jax.jit, compiler_options=_QUICK)
    def run(argument: Any) -> tuple[Any, Array]:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(argument)
        counts, results = counter.run(jaxpr, jnp.zeros(_MOST_PLACES, "float32"), *jax.tree.leaves(argument))
        return jax.tree.structure(shapes).unflatten(results), counts

    def call(argument: Any) -> tuple[Any, Counts]:
        result, counts = run(argument)
        found = Counts(*(collections.Counter() for _ in Counts._fields))
        for (kind, place), count in zip(counter.places, counts.tolist(), strict=False):
            getattr(found, kind).update({place: round(count)} if count else {})
        return result, found

    return call
