"""Defines the primitive that runs a `ScalarProgram` in every lane. It is differentiable to any order.

Native code lowers it to one SIMD loop. XLA gets the program's operations one by one, and fuses them by itself.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad, batching

from jaxsleep._runtime.codegen.call import Job, WorldGroups, run
from jaxsleep._runtime.codegen.derivatives import active_values, jvp_program, vjp_program
from jaxsleep._runtime.codegen.program import ScalarProgram
from jaxsleep._runtime.codegen.programs import WORLDS
from jaxsleep._runtime.primitives.make import make_primitive, mapped_size, worlds_first

_SHORT = 64  # operations; outside a native program, XLA compiles a kernel this short faster than `codegen` does
_GROUP = 8192  # lanes per parallel task


class ArrayBinding(NamedTuple):
    """Maps one array to a run of consecutive inputs or outputs of a program, for all lanes."""

    first: int
    dtype: np.dtype
    columns: tuple[int, ...] = ()  # its shape in one lane
    axis: int | None = None  # position of the lane axis among the columns; `None` if the array has the lanes' shape

    @property
    def numbers(self) -> range:
        return range(self.first, self.first + math.prod(self.columns))

    def shape(self, lanes: tuple[int, ...]) -> tuple[int, ...]:
        return (*self.columns[: self.axis], *lanes, *self.columns[self.axis or 0 :])


def numbered(bindings: Iterable[ArrayBinding], first: int = 0) -> tuple[ArrayBinding, ...]:
    """Renumbers the bindings consecutively, starting at `first`."""
    bindings = list(bindings)
    starts = itertools.accumulate((len(binding.numbers) for binding in bindings), initial=first)
    return tuple(binding._replace(first=start) for binding, start in zip(bindings, starts, strict=False))


def _numbers(bindings: Iterable[ArrayBinding]) -> tuple[int, ...]:
    return tuple(number for binding in bindings for number in binding.numbers)


@dataclasses.dataclass(frozen=True)
class KernelCall:
    """Binds a scalar program to operand and result arrays.

    With `tangents`, it stands for the JVP of `source`, from the first tuple of bindings to the second. That program is
    built only on demand, since reverse mode transposes the call without running it.
    """

    source: ScalarProgram
    operands: tuple[ArrayBinding, ...]
    results: tuple[ArrayBinding, ...]
    tangents: tuple[tuple[ArrayBinding, ...], tuple[ArrayBinding, ...]] | None = None

    def __repr__(self) -> str:
        return f"{len(self.source.order)} operations" + ", differentiated" * bool(self.tangents)

    @property
    def program(self) -> ScalarProgram:
        return jvp_program(self.source, *map(_numbers, self.tangents)) if self.tangents else self.source

    @property
    def digest(self) -> tuple[Any, ...]:
        return self.program.digest, self.operands, self.results

    def __call__(self, lanes: tuple[int, ...], arrays: Sequence[Array]) -> list[Array]:
        """Binds the primitive, and drops the operands that the program does not read."""
        if not self.results:
            return []
        needed = set(self.source.needed)
        kept = [i for i, binding in enumerate(self.operands) if self.tangents or not needed.isdisjoint(binding.numbers)]
        call = dataclasses.replace(self, operands=tuple(self.operands[i] for i in kept))
        return _kernel.bind(*(arrays[i] for i in kept), call=call, lanes=lanes)


def _lower_xla(*arrays: Array, call: KernelCall, lanes: tuple[int, ...]) -> list[Array]:
    program, columns = call.program, dict[int, Array]()
    for x, binding in zip(arrays, call.operands, strict=True):
        flat = [x] if binding.axis is None else jnp.unstack(jnp.moveaxis(x, binding.axis, -1).reshape(-1, *lanes))
        columns.update(zip(binding.numbers, flat, strict=True))
    outputs = program.execute(lambda n: columns[n] if n in columns else lax.broadcast(program.constants[n], lanes))

    def joined(binding: ArrayBinding) -> Array:
        if binding.axis is None:
            return outputs[binding.first]
        return jnp.moveaxis(
            jnp.stack([outputs[i] for i in binding.numbers]).reshape(*binding.columns, *lanes), -1, binding.axis
        )

    return list(map(joined, call.results))


def _lower_native(*arrays: Array, call: KernelCall, lanes: tuple[int, ...]) -> list[Array]:
    """Lowers a call that is outside any native program, such as one in an edit."""
    count = math.prod(lanes)
    if len(call.program.order) <= _SHORT or not arrays or not count:
        return _lower_xla(*arrays, call=call, lanes=lanes)

    def lanes_first(bindings: Sequence[ArrayBinding]) -> tuple[ArrayBinding, ...]:
        return tuple(binding._replace(axis=0 if binding.columns else None) for binding in bindings)

    own = KernelCall(call.program, lanes_first(call.operands), lanes_first(call.results))
    job = Job(
        lambda *flat: _kernel.bind(*flat, call=own, lanes=flat[0].shape[:1]),
        own.digest,
        "",
        [(WORLDS, *binding.columns) for binding in own.operands],
        WorldGroups(_GROUP),
        [jax.ShapeDtypeStruct((count, *binding.columns), binding.dtype) for binding in own.results],
    )
    pairs = zip(arrays, call.operands, strict=True)
    results = run(
        job,
        [
            jnp.moveaxis(x, binding.axis, 0) if binding.axis else x.reshape(count, *binding.columns)
            for x, binding in pairs
        ],
    )
    pairs = zip(results, call.results, strict=True)
    return [
        jnp.moveaxis(x, 0, binding.axis) if binding.axis else x.reshape(binding.shape(lanes)) for x, binding in pairs
    ]


def _outputs(*avals: Any, call: KernelCall, lanes: tuple[int, ...]) -> list[Any]:
    return [jax.core.ShapedArray(binding.shape(lanes), binding.dtype) for binding in call.results]


def _jvp(arrays: Sequence[Array], tangents: Sequence[Any], call: KernelCall, lanes: Any) -> tuple[Any, Any]:
    program, results = call.program, _kernel.bind(*arrays, call=call, lanes=lanes)
    given = {binding: x for binding, x in zip(call.operands, tangents, strict=True) if not isinstance(x, ad.Zero)}
    given = {binding: x for binding, x in given.items() if binding.dtype.kind == "f"}
    moved = active_values(program, _numbers(given))
    wanted = tuple(binding for binding in call.results if any(program.outputs[i] in moved for i in binding.numbers))
    derivative = KernelCall(
        program, call.operands + numbered(given, program.inputs), numbered(wanted), (tuple(given), wanted)
    )
    pushed = dict(zip(wanted, derivative(lanes, [*arrays, *given.values()]), strict=True))
    pairs = zip(call.results, results, strict=True)
    return results, [
        pushed[binding] if binding in pushed else ad.Zero(jax.typeof(x).to_tangent_aval()) for binding, x in pairs
    ]


def _transpose(cotangents: Sequence[Any], *arrays: Any, call: KernelCall, lanes: Any) -> list[Any]:
    assert call.tangents is not None
    (inputs, outputs), count = call.tangents, len(arrays) - len(call.tangents[0])
    given = {binding: x for binding, x in zip(outputs, cotangents, strict=True) if not isinstance(x, ad.Zero)}
    wanted = [binding for binding, x in zip(inputs, arrays[count:], strict=True) if given and ad.is_undefined_primal(x)]
    program = vjp_program(call.source, _numbers(wanted), _numbers(given))
    backward = KernelCall(program, call.operands[:count] + numbered(given, call.source.inputs), numbered(wanted))
    pulled = dict(zip(wanted, backward(lanes, [*arrays[:count], *given.values()]), strict=True))
    return [*[None] * count, *map(pulled.get, inputs)]


def _batch(arrays: Sequence[Array], axes: Any, call: KernelCall, lanes: Any) -> tuple[Any, list[int]]:
    """Adds the mapped axis to the lanes. Only a call without columns is ever mapped."""
    size = mapped_size(arrays, axes)
    return _kernel.bind(*worlds_first(arrays, axes, size), call=call, lanes=(size, *lanes)), [0] * len(call.results)


_kernel = make_primitive("kernel", _outputs, _lower_xla, _lower_native)
ad.primitive_jvps[_kernel] = _jvp
ad.primitive_transposes[_kernel] = _transpose
batching.primitive_batchers[_kernel] = _batch
