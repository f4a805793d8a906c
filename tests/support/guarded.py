"""Runs native programs on buffers that lie against unreadable pages, with states that hold wild numbers.

It is a program of its own, because a stray access ends the process.
"""

import ctypes
import mmap
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import jaxsleep as js
from jaxsleep._runtime.codegen import programs
from support.full_scenes import everything, robots, warehouse

RANDOM = np.random.default_rng(0)
CALLS = []
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def between_guards(size, at_end):
    """So many bytes of rubbish, which end or start at a page that cannot be touched."""
    room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), "uint8")
    whole[:] = 255 if at_end else 127
    for page in (0, mmap.PAGESIZE + room):
        assert _protect(whole.ctypes.data + page, mmap.PAGESIZE, 0) == 0
    return whole[mmap.PAGESIZE + (room - size) * at_end :][:size]


def guarded_call(target, types, input_output_aliases):
    """Stands for `jax.ffi.ffi_call`. It builds XLA's call frame by hand."""
    handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(programs._loaded[target.split("_")[1]].handler)

    def run(plan, at_end, arrays):
        kept = []

        def words(*numbers):
            kept.append(np.array(numbers, "int64"))
            return kept[-1].ctypes.data

        operands = [between_guards(x.nbytes, at_end) for x in arrays]
        for buffer, x in zip(operands, arrays, strict=True):
            buffer[:] = np.frombuffer(np.asarray(x).tobytes(), "uint8")
        results = [between_guards(x.size * x.dtype.itemsize, at_end) for x in types]
        for operand, result in input_output_aliases.items():
            results[result] = operands[operand]
        lists = [words(0, *(words(0, 0, 0, x.ctypes.data) for x in each)) + 8 for each in (operands, results)]
        frame = {9: lists[0], 12: len(results), 14: lists[1], 20: words(words(0, 0, words(*plan)))}
        assert handler(words(*(frame.get(i, 0) for i in range(22)))) is None
        return [x.view(like.dtype).reshape(like.shape).copy() for x, like in zip(results[:-1], types, strict=False)]

    def call(*arrays, plan):
        def twice(*arrays):
            CALLS.append(target)
            first, second = (run(plan, at_end, arrays) for at_end in (False, True))
            CALLS.append(all(a.tobytes() == b.tobytes() for a, b in zip(first, second, strict=True)))
            return second

        return jax.pure_callback(twice, types[:-1], *arrays)

    return call


def wild(state, share):
    """A share of the entries of all tables is far out of range, or not a number."""

    def spoil(x):
        x = np.array(x)
        if x.dtype.kind == "f":
            bad = RANDOM.choice([np.nan, np.inf, -1e30, 0], x.shape)
        else:
            bad = RANDOM.choice([-(2**31), 2**31 - 1, -1, -2, 1, 2, 17, 255, 100_000, 2**29], x.shape)
        return np.where(RANDOM.random(x.shape) < share * (0.1 if x.dtype.kind == "f" else 1), bad.astype(x.dtype), x)

    tables = "bodies", "colliders", "bvh", "pairs", "ledger", "multibody", "soft"
    return state.replace(**{name: jax.tree.map(spoil, getattr(state, name)) for name in tables})


@jax.jit
def exercise(state):
    moved = js.set_body(js.advance(state, 2), 3, position=(0, 0, 0.3))
    hit = js.cast_ray(moved, (0, 0, 3), jnp.array([(0, 0, -1.0), (0.1, 0.2, -1)]))
    return js.where(moved.status != 0, state, moved), hit


@jax.jit
def gradient(state):
    def height(velocity):
        return js.step(state.replace(bodies=state.bodies.replace(velocity=velocity))).bodies.position[..., 2].sum()

    return jax.grad(height)(state.bodies.velocity)


def main(rounds, *names):
    warnings.filterwarnings("error", "jaxsleep has no native code")
    jax.ffi.ffi_call = guarded_call
    scenes = {"everything": lambda: js.replicate(everything(), 3), "warehouse": warehouse, "robots": robots}
    for name in names:
        function = gradient if name.endswith(" gradient") else exercise
        state = js.advance(scenes[name.split()[0]](), 30)
        jax.block_until_ready(function(state))
        assert CALLS and False not in CALLS, "a result depends on what scratch memory held before"
        for i in range(int(rounds)):
            jax.block_until_ready(function(jax.device_put(wild(state, 0.5 ** (i % 8)))))
        CALLS.clear()
    print("nothing was touched")


if __name__ == "__main__":
    main(*sys.argv[1:])
