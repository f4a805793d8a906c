"""Each primitive of the native back end against XLA, in registers, in static loops and in loops of symbolic length."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from jaxsleep._runtime.access import scratch
from jaxsleep._runtime.codegen.arithmetic import ELEMENTWISE
from jaxsleep._runtime.codegen.call import Job, WorldGroups, run
from jaxsleep._runtime.codegen.expansions import EXPANSIONS
from jaxsleep._runtime.codegen.operations import RULES
from jaxsleep._runtime.codegen.programs import WORLDS
from jaxsleep._runtime.codegen.reader import JaxprReader, variable
from jaxsleep._runtime.codegen.sizes import largest, round_up, size_of, tabulate
from jaxsleep._runtime.lists import Rows, count_up

pytestmark = pytest.mark.xdist_group("native primitives")
seeds = given(st.integers(0, 2**31))


@functools.cache
def both(function, *shapes):
    """A function that returns a dict of arrays, natively and with XLA. A name in a shape is a symbolic size."""

    def natively(*arrays):
        like = jax.eval_shape(function, *arrays)

        def in_one_world(world, *arrays):
            return [lax.broadcast(x, world.shape) for x in jax.tree.leaves(function(*arrays))]

        types = [jax.ShapeDtypeStruct((1, *x.shape), x.dtype) for x in jax.tree.leaves(like)]
        identity = Path(__file__).read_text("utf-8"), function.__name__
        job = Job(in_one_world, identity, "", [(WORLDS,), *shapes], WorldGroups(1), types)
        return jax.tree.structure(like).unflatten(x[0] for x in run(job, [jnp.zeros(1, bool), *arrays]))

    return jax.jit(natively), jax.jit(function)


def compare(function, shapes, *arrays, tolerance=0.0):
    ours, theirs = (jax.device_get(f(*arrays)) for f in both(function, *shapes))
    for name, expected in theirs.items():
        assert ours[name].dtype == expected.dtype
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(ours[name], expected, tolerance, tolerance, err_msg=name)
        else:
            np.testing.assert_array_equal(ours[name], expected, err_msg=name)


def edge_values(dtype):
    if np.dtype(dtype).kind == "b":
        return np.array([False, True])
    if np.dtype(dtype).kind == "f":
        powers = [s * 2.0**k + d for s in (1, -1) for k in (7, 8, 15, 16, 31, 32, 63, 64) for d in (-1, 0)]
        big = np.finfo(dtype).max
        return np.array([0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, np.nan, np.inf, -np.inf, big, -big, *powers], dtype)
    low, high, bits = np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).bits
    return np.array([0, 1, 2, bits - 1, bits, bits + 1, low, low + 1, high, high - 1, -1 if low else 3], dtype)


def values(random, dtype, shape, edges=0.5):
    if np.dtype(dtype).kind == "f":
        usual = (3 * random.normal(size=shape)).astype(dtype)
    else:
        usual = (random.integers(-(2**62), 2**62, shape) >> random.integers(64, size=shape)).astype(dtype)
    return np.where(random.random(shape) < edges, random.choice(edge_values(dtype), shape), usual)


def primitives(names, *operands):
    return {name: getattr(lax, name)(*operands) for name in names.split()}


def exact(a, b, c):
    results = primitives("eq ne lt le gt ge max min", a, b) | {"select": lax.select(a < b, b, c)}
    results |= {
        f"to {t}": a.astype(jax.dtypes.canonicalize_dtype(t))
        for t in ["?", "i1", "u1", "i2", "i4", "u4", "i8", "u8", "f4", "f8"]
    }
    if not jnp.issubdtype(a.dtype, jnp.floating):
        results |= primitives("bitwise_and bitwise_or bitwise_xor", a, b) | primitives("bitwise_not", a)
    if a.dtype == bool:
        return results
    results |= primitives("add sub mul div rem", a, b) | primitives("neg sign square", a)
    results |= {"clamp": lax.clamp(a, b, c), "cube": a**3, "one": a**0, "by 7": lax.div(a, jnp.asarray(7, a.dtype))}
    results |= {"of three": lax.select_n((a < b).astype("int32") + (a < c).astype("int32"), a, b, c)}
    if jnp.issubdtype(a.dtype, jnp.floating):
        results |= primitives("abs floor ceil round is_finite sqrt", a) | {"even": jnp.round(a)}
        return results | {"bits": a.view(f"int{8 * a.dtype.itemsize}")}
    results |= primitives("shift_left shift_right_logical shift_right_arithmetic", a, b)
    return results | primitives("population_count clz" + " abs" * jnp.issubdtype(a.dtype, jnp.signedinteger), a)


def rounded(a, b, c):
    unary = "exp exp2 expm1 log log1p cbrt rsqrt logistic sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
    return primitives(unary + " erf erfc", a) | primitives("pow atan2 nextafter", a, b) | {"inverse": a**-2}


def in_all_forms(function):
    @functools.wraps(function)
    def each(*arrays):
        rows, block = arrays[:3], arrays[3:]
        forms = {"rows": rows, "vector": [x[:13] for x in block], "scalar": [x[0] for x in block]}
        return {f"{name} in {form}": x for form, own in forms.items() for name, x in function(*own).items()}

    return each


EXACT, ROUNDED, FORMS = in_all_forms(exact), in_all_forms(rounded), [("n",)] * 3 + [(16,)] * 3


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int32", "uint32", "int64", "float32", "float64"])
@seeds
def test_arithmetic_gives_what_xla_gives_even_where_llvm_leaves_it_undefined(dtype, seed):
    random = np.random.default_rng(seed)
    with jax.enable_x64(np.dtype(dtype).itemsize == 8):
        arrays = [values(random, np.dtype(dtype), size) for size in [203] * 3 + [16] * 3]
        compare(EXACT, FORMS, *arrays, tolerance=4 * np.finfo(dtype).eps if "float" in dtype else 0)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float64", 1e-12)])
@seeds
def test_functions_of_the_c_library_agree_with_xla(dtype, tolerance, seed):
    random, edges = np.random.default_rng(seed), [0, 1, -1, np.nan, np.inf, -np.inf]
    arrays = [np.r_[random.choice(edges, 6), 2 * random.normal(size=n - 6)].astype(dtype) for n in [203] * 3 + [16] * 3]
    with jax.enable_x64(dtype == "float64"):
        compare(ROUNDED, FORMS, *arrays, tolerance=tolerance)


def arranged(x, y):
    """For (n, 4, 3) and (n, 3) arrays."""
    zero = jnp.zeros((), x.dtype)
    results = {
        "transpose": x.transpose(2, 0, 1).reshape(3, -1) + 1,
        "slice": lax.slice_in_dim(x, 1, 4, 2, axis=1) * y[:, None],
        "rev": lax.rev(x, (0, 2)),
        "concatenate": jnp.concatenate([x, y[:, None], x], 1),
        "along rows": jnp.concatenate([y, -y]),
        "stack": jnp.stack([*jnp.unstack(x, axis=1), y], -1),
        "split": jnp.split(x, [1], 2)[1],
        "pad": lax.pad(x, zero - 7, [(2, 1, 0), (-1, 2, 1), (0, -1, 0)]),
        "tile": jnp.tile(y, (2, 3)),
        "iota": lax.broadcasted_iota(x.dtype, x.shape, 0) + lax.broadcasted_iota(x.dtype, x.shape, 2),
        "size": zero + jnp.asarray(x.size, x.dtype),
        "dot": jnp.einsum("nij,nj->ni", x, y),
        "dot over rows": jnp.einsum("nij,nk->kij", x, y),
        "empty dot": jnp.einsum("nij,nj->ni", x[..., :0], y[:, :0]),
        "empty sum": x[:, :0].sum(1),
        "sort": jnp.stack(lax.sort([y[:, 0], y[:, 1], y[:, 2]], num_keys=2)),
        "sort rows": jnp.sort(x, 1),
        "prod": jnp.sign(x).prod((0, 2)),
        "xor": lax.reduce_xor(x > 0, (0,)),
    }
    for axis in (0, 1, 2, (0, 2), None):
        results |= {f"{name} {axis}": getattr(x, name)(axis) for name in ("sum", "max", "min")}
        results |= {f"{name} {axis}": getattr(x > -2, name)(axis) for name in ("any", "all")}
    for axis in (0, 2):
        results |= {f"{name} {axis}": getattr(x, name)(axis) for name in ("argmax", "argmin")}
        results |= {
            f"{f.__name__} {axis}": f(x, axis, reverse=bool(axis)) for f in (lax.cumsum, lax.cummax, lax.cummin)
        }
    return results | {"cumprod": lax.cumprod(x, 2)}


@pytest.mark.parametrize(("rows", "size"), [(2, 2), (16, 16), (37, 37), ("n", 1), ("n", 37)])
@settings(max_examples=10)
@seeds
def test_rearranging_reducing_and_sorting_agree_with_xla(rows, size, seed):
    random = np.random.default_rng(seed)
    x, y = (random.integers(-3, 4, shape).astype("float32") for shape in ((size, 4, 3), (size, 3)))
    for table in (x, y) * (seed % 2):
        table.flat[random.integers(table.size, size=3)] = np.nan, np.inf, -0.0
    compare(arranged, [(rows, 4, 3), (rows, 3)], x, y)


def indexed(table, index, rows):
    """For (n, 7), (2, lanes) and (2, 7, lanes) arrays."""
    rows, first, results = rows.swapaxes(1, 2), index[0], {}
    distinct = jnp.where(((index[0][:, None] == index[0][None]).cumsum(1).diagonal() == 1), first, -1)
    for columns in (1, 2, 3, 4, 7):
        own, new = table[:, :columns] + 0, rows[..., :columns]
        for mode in ("clip", "fill"):
            results[f"{mode} {columns}"] = own.at[index].get(mode=mode, wrap_negative_indices=False)
        for name in ("add", "min", "max"):
            results[f"{name} {columns}"] = getattr(own.at[index], name)(new, mode="drop", wrap_negative_indices=False)
        results[f"set {columns}"] = own.at[distinct].set(new[0], mode="drop", wrap_negative_indices=False)
    window = lax.dynamic_slice(table, (first[0], first[1]), (1, 4))
    return results | {
        "strided": table.T.at[:, first].get(mode="clip"),
        "two indices": table.at[first, index[1]].get(mode="fill", fill_value=5),
        "batched": jnp.take_along_axis(rows, index[..., None], 2, mode="clip"),
        "clipped add": table.at[first, index[1]].add(1, mode="clip"),
        "subtract": table.at[first].subtract(rows[0], mode="drop"),
        "multiply": table.at[first].multiply(jnp.sign(rows[0]), mode="drop"),
        "window": window,
        "update": lax.dynamic_update_slice(table, window + 1, (index[1, 0], index[1, 1])),
        "unchanged": table,
    }


@pytest.mark.parametrize(("dtype", "lanes"), [("float32", 16), ("int8", 32), ("int32", 5), ("float64", 37)])
@seeds
def test_gathers_and_scatters_clamp_and_drop_as_xla_does(dtype, lanes, seed):
    random = np.random.default_rng(seed)
    table, rows = (random.integers(-9, 9, shape).astype(dtype) for shape in ((11, 7), (2, 7, lanes)))
    index = np.where(
        random.random((2, lanes)) < 0.3, values(random, "int32", (2, lanes)), random.integers(-2, 13, (2, lanes))
    )
    with jax.enable_x64(dtype == "float64"):
        compare(indexed, [("n", 7), index.shape, rows.shape], table, index.astype("int32"), rows)


def looped(x, count):
    """Tables that swap places, alias each other and outlive their updates, which must then not happen in place."""

    def swap(i, carry):
        a, b, c = carry
        changed = a.at[i].add(b[i] + 1, mode="drop")
        return lax.cond(i % 2 == 0, lambda: (b, changed, c + a), lambda: (changed, a[::-1], c.at[0].set(a[0])))

    a, b, c = lax.fori_loop(0, count, swap, (x, x, 2 * x))
    total, sums = lax.scan(lambda total, row: (total + row, total * 2), jnp.zeros(3), a, reverse=True)
    chosen = lax.switch(count - 1, [lambda: a, lambda: b.at[0].mul(2), lambda: a + b])
    listed = Rows.of(x[:, 0] > 0, 16)
    ordered, ends = listed.sort(lambda rows: rows % 3, 3)
    doubled = count_up(x.shape[0], lambda k, x: x.at[k].mul(2), x, grain=4)
    results = {"a": a, "b": b, "c": c, "total": total, "sums": sums, "chosen": chosen, "x": x, "doubled": doubled}
    results |= {"listed": listed.chunk(count % 2), "ordered": ordered.chunk(count % 4), "ends": ends}
    return results | {"filled": scratch((x.shape[0] + 1,), "int32", 1, 9)[jnp.array([0, -1])]}


@pytest.mark.parametrize("rows", [45, "n"])
@seeds
def test_loops_branches_and_lists_agree_with_xla(rows, seed):
    random = np.random.default_rng(seed)
    compare(looped, [(rows, 3), ()], random.integers(-3, 4, (45, 3)).astype("float32"), np.int32(seed % 7))


def test_these_tests_reach_every_rule():
    """Those for kernels and their fused operations are in test_pool.py, and those of symbolic sizes in the step."""

    def names(jaxpr):
        own = {equation.primitive.name for equation in jaxpr.eqns}
        reader = JaxprReader({})
        reader.read(jaxpr, list(map(variable, jaxpr.in_avals)))
        ops = list(reader.ops)
        for op in ops:
            ops += (inner for block in op.blocks for inner in block.ops)
        return own | {op.name for op in ops}

    floats, whole = jnp.ones(16), jnp.ones(16, "int32")
    cases = [(exact, *[floats] * 3), (exact, *[whole] * 3), (rounded, *[floats] * 3), (looped, jnp.ones((45, 3)), 1)]
    cases += [(arranged, jnp.ones((2, 4, 3)), jnp.ones((2, 3)))]
    cases += [(indexed, jnp.ones((11, 7)), jnp.ones((2, 16), "int32"), jnp.ones((2, 7, 16)))]
    reached = set().union(*(names(jax.make_jaxpr(function)(*arrays)) for function, *arrays in cases))
    assert {*RULES, *ELEMENTWISE, *EXPANSIONS} - reached <= {
        "kernel",
        "multiply_add",
        "shrink",
        "add_any",
        "stop_gradient",
        *EXPANSIONS,
    }


@given(st.lists(st.tuples(*[st.integers(0, 99)] * 4), min_size=1), st.integers(1, 10**6), st.integers(1, 10**6))
def test_tabulated_stack_sizes_give_their_largest(coefficients, worlds, slots):
    def sizes(w, s):
        return [a + b * w * s + round_up(c * s, 64) * w + round_up(d * w, 16) for a, b, c, d in coefficients]

    table = tabulate(sizes(size_of("worlds"), size_of("slots")))
    assert largest(table, {"worlds": worlds, "slots": slots}) == max(sizes(worlds, slots))
