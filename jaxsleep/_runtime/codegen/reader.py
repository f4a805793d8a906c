"""Translates a jaxpr into the IR, with inlining and common subexpression elimination."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxsleep._runtime.codegen.expansions import EXPANSIONS
from jaxsleep._runtime.codegen.ir import Op, OpBlock, Unsupported, Var
from jaxsleep._runtime.codegen.sizes import size_of

CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
_IDENTITIES = {"stop_gradient", "copy", "optimization_barrier", "name"}
_RESHAPES = {"reshape", "squeeze"}
_FRESH = {"empty", "scratch"}  # never merged, since each needs its own buffer
_DTYPES = {np.dtype(name): np.dtype(name) for name in ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"]}
_INDEX = np.dtype("int32")


def is_supported(dtype: Any) -> bool:
    """Returns whether native code can hold arrays of this dtype."""
    return dtype in _DTYPES


def variable(aval: Any) -> Var:
    """Makes an IR variable for an aval.

    `float0`, the tangent type of integers, becomes `bool`, since nothing reads it. An unsupported dtype is refused only
    if the variable is used.
    """
    dtype = np.dtype(bool) if aval.dtype == jax.dtypes.float0 else _DTYPES.get(aval.dtype, aval.dtype)
    return Var(tuple(map(size_of, aval.shape)), dtype)


class JaxprReader:
    """Appends the equations of jaxprs to one IR block."""

    def __init__(self, constants: dict[Any, Var]) -> None:
        self.constants = constants  # shared by all blocks
        self.ops: list[Op] = []
        self.known: dict[Any, list[Var]] = {}

    def constant(self, value: Any, dtype: Any) -> Var:
        if dtype == jax.dtypes.float0:
            value, dtype = np.zeros(np.shape(value)), np.dtype(bool)
        if not is_supported(dtype):
            raise Unsupported(f"arrays of {dtype}")
        array = np.asarray(value, dtype)
        key = array.dtype, array.shape, array.tobytes()
        return self.constants.get(key) or self.constants.setdefault(key, Var(array.shape, array.dtype, array))

    def append(self, op: Op) -> list[Var]:
        for i, v in (*enumerate(op.outputs), *enumerate(op.variables)):
            v.source = op, i
        self.ops.append(op)
        return op.outputs

    def apply(self, name: str, inputs: list[Var], outputs: list[Var], /, **params: Any) -> list[Var]:
        """Appends an operation, unless it is a no-op or an equal one exists already, and returns its outputs."""
        if name in _RESHAPES and params.get("dimensions" if name == "reshape" else "") is None:
            name, params, before = "reshape", {}, inputs[0].source
            inputs = [before[0].inputs[0].resolved()] if before and before[0].name == "reshape" else inputs
        elif name == "reshape":
            raise Unsupported("a reshape with dimensions")
        if name in ("reshape", "convert_element_type", "broadcast_in_dim") and (
            (inputs[0].shape, inputs[0].dtype) == (outputs[0].shape, outputs[0].dtype)
        ):
            return inputs[:1]
        if name in _FRESH:
            return self.append(Op(name, inputs, outputs, params))
        key = name, *inputs, *(v.shape for v in outputs), *params.values()
        if key not in self.known:
            self.known[key] = self.append(Op(name, inputs, outputs, params))
        return self.known[key]

    def read(self, closed: Any, arguments: Sequence[Var]) -> list[Var]:
        """Inlines a jaxpr, and returns its results."""
        jaxpr = getattr(closed, "jaxpr", closed)
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, x in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            values[var] = self.constant(x, var.aval.dtype)

        def value(atom: Any) -> Var:
            return self.constant(atom.val, atom.aval.dtype) if hasattr(atom, "val") else values[atom]

        for equation in jaxpr.eqns:
            if equation.effects:
                raise Unsupported(f"the side effect of {equation.primitive.name}")
            values.update(
                zip(equation.outvars, self._equation(equation, list(map(value, equation.invars))), strict=True)
            )
        return list(map(value, jaxpr.outvars))

    def _equation(self, equation: Any, inputs: list[Var]) -> list[Var]:
        name, params = equation.primitive.name, equation.params
        if name in CALLS:
            return self.read(params[CALLS[name]], inputs)
        if name in _IDENTITIES:
            return inputs
        if name in EXPANSIONS:
            expansion = functools.partial(EXPANSIONS[name], **params)
            return self.read(jax.make_jaxpr(expansion)(*(x.aval for x in equation.invars)), inputs)
        if name == "platform_index":
            return [self.constant(next(i for i, p in enumerate(params["platforms"]) if not p or "cpu" in p), _INDEX)]
        outputs = [variable(v.aval) for v in equation.outvars]
        if name == "while":
            return self._while(inputs, **params)
        if name == "cond":
            return self._cond(inputs[0], inputs[1:], params["branches"])
        if name == "scan":
            return self._scan(inputs, outputs, params)
        return self.apply("empty" if name == "empty2" else name, inputs, outputs, **params)

    def _block(self, jaxpr: Any, arguments: Sequence[Var]) -> OpBlock:
        inner = JaxprReader(self.constants)
        return OpBlock(inner.ops, inner.read(jaxpr, arguments))

    def _loop(self, starts: list[Var], variables: list[Var], test: OpBlock, body: OpBlock) -> list[Var]:
        """Appends a `while`. A loop-invariant variable is replaced by its initial value."""
        outputs = self.append(Op("while", starts, [v.like() for v in starts], {}, (test, body), variables))
        for start, v, result, output in zip(starts, variables, body.results, outputs, strict=True):
            if result.resolved() in (v, start.resolved()):
                v.same = output.same = start
        return [v.resolved() for v in outputs]

    def _while(self, inputs: list[Var], cond_nconsts: int, body_nconsts: int, cond_jaxpr: Any, body_jaxpr: Any) -> Any:
        starts = inputs[cond_nconsts + body_nconsts :]
        variables = [v.like() for v in starts]
        test = self._block(cond_jaxpr, inputs[:cond_nconsts] + variables)
        if test.results[0].shape:  # under `vmap`
            raise Unsupported("a while_loop whose condition differs from lane to lane")
        body = self._block(body_jaxpr, inputs[cond_nconsts : cond_nconsts + body_nconsts] + variables)
        return self._loop(starts, variables, test, body)

    def _cond(self, index: Var, operands: list[Var], branches: Sequence[Any]) -> list[Var]:
        if index.constant is not None or len(branches) == 1:
            return self.read(branches[0 if index.constant is None else int(index.constant)], operands)
        blocks = tuple(self._block(branch, operands) for branch in branches)
        outputs = self.append(Op("cond", [index], [v.like() for v in blocks[0].results], {}, blocks))
        results = zip(*([v.resolved() for v in block.results] for block in blocks), strict=True)
        return [each[0] if len(set(each)) == 1 else output for output, each in zip(outputs, results, strict=True)]

    def _scan(self, inputs: list[Var], outputs: list[Var], params: dict[str, Any]) -> list[Var]:
        """Lowers a `scan` to a counted `while`.

        Scanned values are recognised by having one more axis than in the body.
        """
        jaxpr, zero = params["jaxpr"], self.constant(0, _INDEX)
        carried = sum(len(v.shape) == aval.ndim for v, aval in zip(outputs, jaxpr.out_avals, strict=True))
        whole = sum(len(v.shape) == aval.ndim for v, aval in zip(inputs, jaxpr.in_avals, strict=True))
        (length,) = self.apply("dim_as_value", [], [zero.like()], dim=params["length"])
        stacks = [self.apply("empty", [], [v.like()])[0] for v in outputs[carried:]]
        starts = [zero, *inputs[whole - carried : whole], *stacks]
        counter, *variables = (v.like() for v in starts)
        test, body = JaxprReader(self.constants), JaxprReader(self.constants)
        continues = test.apply("lt", [counter, length], [Var((), np.dtype(bool))])
        (following,) = body.apply("add", [counter, self.constant(1, _INDEX)], [zero.like()])
        (row,) = body.apply("sub", [length, following], [zero.like()]) if params["reverse"] else [counter]

        def corner(table: Var) -> list[Var]:
            return [row, *[zero] * (len(table.shape) - 1)]

        def reshaped(x: Var, shape: Any) -> Var:
            return body.apply("reshape", [x], [Var(shape, x.dtype)])[0]

        def item(table: Var) -> Var:
            window = Var((1, *table.shape[1:]), table.dtype)
            return reshaped(body.apply("dynamic_slice", [table, *corner(table)], [window])[0], table.shape[1:])

        results = body.read(jaxpr, [*inputs[: whole - carried], *variables[:carried], *map(item, inputs[whole:])])
        results[carried:] = [
            body.apply("dynamic_update_slice", [table, reshaped(x, (1, *x.shape)), *corner(table)], [table.like()])[0]
            for table, x in zip(variables[carried:], results[carried:], strict=True)
        ]
        blocks = OpBlock(test.ops, continues), OpBlock(body.ops, [following, *results])
        return self._loop(starts, [counter, *variables], *blocks)[1:]
