"""The primitive that runs a `ScalarProgram` in every lane, with its derivatives of any order.

Native code makes one SIMD loop of it. XLA gets the program's operations, and fuses them by itself.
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
from jaxsleep._runtime.codegen.derivatives import moving, pulled_back, pushed_forward
from jaxsleep._runtime.codegen.program import ScalarProgram
from jaxsleep._runtime.codegen.programs import WORLDS
from jaxsleep._runtime.primitives.make import make_primitive, mapped_size, worlds_first

_SHORT = 64  # operations; outside a native program, XLA compiles so few sooner than a call of native code
_GROUP = 8192  # lanes that are worth a thread


class Slot(NamedTuple):
    """An array that holds some consecutive inputs or outputs of a program, for all lanes."""

    first: int
    dtype: np.dtype
    columns: tuple[int, ...] = ()  # its shape in one lane
    axis: int | None = None  # where the lanes are among those; without one, the array has the shape of the lanes

    @property
    def numbers(self) -> range:
        return range(self.first, self.first + math.prod(self.columns))

    def shape(self, lanes: tuple[int, ...]) -> tuple[int, ...]:
        return (*self.columns[: self.axis], *lanes, *self.columns[self.axis or 0 :])


def in_a_row(slots: Iterable[Slot], first: int = 0) -> tuple[Slot, ...]:
    """The slots, numbered one after another."""
    slots = list(slots)
    starts = itertools.accumulate((len(slot.numbers) for slot in slots), initial=first)
    return tuple(slot._replace(first=start) for slot, start in zip(slots, starts, strict=False))


def _numbers(slots: Iterable[Slot]) -> tuple[int, ...]:
    return tuple(number for slot in slots for number in slot.numbers)


@dataclasses.dataclass(frozen=True)
class KernelCall:
    """With `tangents`, it is the derivative of the source, from the first slots of these to the second.

    That program is made only if it is run, since reverse mode only transposes it.
    """

    source: ScalarProgram
    operands: tuple[Slot, ...]
    results: tuple[Slot, ...]
    tangents: tuple[tuple[Slot, ...], tuple[Slot, ...]] | None = None

    def __repr__(self) -> str:
        return f"{len(self.source.order)} operations" + ", differentiated" * bool(self.tangents)

    @property
    def program(self) -> ScalarProgram:
        return pushed_forward(self.source, *map(_numbers, self.tangents)) if self.tangents else self.source

    @property
    def digest(self) -> tuple[Any, ...]:
        return self.program.digest, self.operands, self.results

    def __call__(self, lanes: tuple[int, ...], arrays: Sequence[Array]) -> list[Array]:
        """Leaves out the operands that the program ignores."""
        if not self.results:
            return []
        needed = set(self.source.needed)
        kept = [i for i, slot in enumerate(self.operands) if self.tangents or not needed.isdisjoint(slot.numbers)]
        call = dataclasses.replace(self, operands=tuple(self.operands[i] for i in kept))
        return _kernel.bind(*(arrays[i] for i in kept), call=call, lanes=lanes)


def _with_xla(*arrays: Array, call: KernelCall, lanes: tuple[int, ...]) -> list[Array]:
    program, columns = call.program, dict[int, Array]()
    for x, slot in zip(arrays, call.operands, strict=True):
        flat = [x] if slot.axis is None else jnp.unstack(jnp.moveaxis(x, slot.axis, -1).reshape(-1, *lanes))
        columns.update(zip(slot.numbers, flat, strict=True))
    outputs = program.execute(lambda n: columns[n] if n in columns else lax.broadcast(program.constants[n], lanes))

    def joined(slot: Slot) -> Array:
        if slot.axis is None:
            return outputs[slot.first]
        return jnp.moveaxis(jnp.stack([outputs[i] for i in slot.numbers]).reshape(*slot.columns, *lanes), -1, slot.axis)

    return list(map(joined, call.results))


def _natively(*arrays: Array, call: KernelCall, lanes: tuple[int, ...]) -> list[Array]:
    """For a call from outside any native program, such as an edit."""
    count = math.prod(lanes)
    if len(call.program.order) <= _SHORT or not arrays or not count:
        return _with_xla(*arrays, call=call, lanes=lanes)

    def lanes_first(slots: Sequence[Slot]) -> tuple[Slot, ...]:
        return tuple(slot._replace(axis=0 if slot.columns else None) for slot in slots)

    own = KernelCall(call.program, lanes_first(call.operands), lanes_first(call.results))
    job = Job(
        lambda *flat: _kernel.bind(*flat, call=own, lanes=flat[0].shape[:1]),
        own.digest,
        "",
        [(WORLDS, *slot.columns) for slot in own.operands],
        WorldGroups(_GROUP),
        [jax.ShapeDtypeStruct((count, *slot.columns), slot.dtype) for slot in own.results],
    )
    pairs = zip(arrays, call.operands, strict=True)
    results = run(
        job, [jnp.moveaxis(x, slot.axis, 0) if slot.axis else x.reshape(count, *slot.columns) for x, slot in pairs]
    )
    pairs = zip(results, call.results, strict=True)
    return [jnp.moveaxis(x, 0, slot.axis) if slot.axis else x.reshape(slot.shape(lanes)) for x, slot in pairs]


def _outputs(*avals: Any, call: KernelCall, lanes: tuple[int, ...]) -> list[Any]:
    return [jax.core.ShapedArray(slot.shape(lanes), slot.dtype) for slot in call.results]


def _differentiate(arrays: Sequence[Array], tangents: Sequence[Any], call: KernelCall, lanes: Any) -> tuple[Any, Any]:
    program, results = call.program, _kernel.bind(*arrays, call=call, lanes=lanes)
    given = {slot: x for slot, x in zip(call.operands, tangents, strict=True) if not isinstance(x, ad.Zero)}
    given = {slot: x for slot, x in given.items() if slot.dtype.kind == "f"}
    moved = moving(program, _numbers(given))
    wanted = tuple(slot for slot in call.results if any(program.outputs[i] in moved for i in slot.numbers))
    derivative = KernelCall(
        program, call.operands + in_a_row(given, program.inputs), in_a_row(wanted), (tuple(given), wanted)
    )
    pushed = dict(zip(wanted, derivative(lanes, [*arrays, *given.values()]), strict=True))
    pairs = zip(call.results, results, strict=True)
    return results, [pushed[slot] if slot in pushed else ad.Zero(jax.typeof(x).to_tangent_aval()) for slot, x in pairs]


def _transpose(cotangents: Sequence[Any], *arrays: Any, call: KernelCall, lanes: Any) -> list[Any]:
    assert call.tangents is not None
    (inputs, outputs), count = call.tangents, len(arrays) - len(call.tangents[0])
    given = {slot: x for slot, x in zip(outputs, cotangents, strict=True) if not isinstance(x, ad.Zero)}
    wanted = [slot for slot, x in zip(inputs, arrays[count:], strict=True) if given and ad.is_undefined_primal(x)]
    program = pulled_back(call.source, _numbers(wanted), _numbers(given))
    backward = KernelCall(program, call.operands[:count] + in_a_row(given, call.source.inputs), in_a_row(wanted))
    pulled = dict(zip(wanted, backward(lanes, [*arrays[:count], *given.values()]), strict=True))
    return [*[None] * count, *map(pulled.get, inputs)]


def _batch(arrays: Sequence[Array], axes: Any, call: KernelCall, lanes: Any) -> tuple[Any, list[int]]:
    """Only a call without columns is ever mapped."""
    size = mapped_size(arrays, axes)
    return _kernel.bind(*worlds_first(arrays, axes, size), call=call, lanes=(size, *lanes)), [0] * len(call.results)


_kernel = make_primitive("kernel", _outputs, _with_xla, _natively)
ad.primitive_jvps[_kernel] = _differentiate
ad.primitive_transposes[_kernel] = _transpose
batching.primitive_batchers[_kernel] = _batch
