"""Lowers the elementwise primitives, on scalars or vectors. Where LLVM leaves a result undefined, they match XLA."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxsleep._runtime.codegen.builder import BOOL, F32, F64, Function, literal, type_of
from jaxsleep._runtime.codegen.ir import Unsupported

_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_INTRINSICS = {"sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "population_count": "ctpop", "multiply_add": "fmuladd"}
_LIBM_FUNCTIONS = [
    "exp",
    "exp2",
    "expm1",
    "log",
    "log1p",
    "pow",
    "cbrt",
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
    "atan2",
    "sinh",
    "cosh",
    "tanh",
    "asinh",
    "acosh",
    "atanh",
    "erf",
    "erfc",
    "nextafter",
]


def identity_of(name: str, dtype: np.dtype) -> Any:
    """Returns the identity element of a reduction."""
    if name in ("add", "or", "xor", "mul"):
        return int(name == "mul")
    if dtype.kind in "fb":
        low, high = (-np.inf, np.inf) if dtype.kind == "f" else (0, 1)
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return {"max": low, "min": high, "and": high if dtype.kind in "ub" else -1}[name]


class Arithmetic:
    """Emits operations on operands of one type. Each public method lowers the primitive of the same name."""

    def __init__(self, f: Function, dtype: np.dtype, width: int) -> None:
        self._f, self._dtype, self._width, self._type = f, dtype, width, type_of(dtype, width)
        self._real, self._signed, self._bits = dtype.kind == "f", dtype.kind == "i", 8 * dtype.itemsize

    def _number(self, value: Any) -> str:
        return literal(value, self._dtype, self._width)

    def _binary(self, instruction: str, a: str, b: str) -> str:
        return self._f.emit(f"{instruction} {self._type} {a}, {b}")

    def _cast(self, instruction: str, x: str, dtype: np.dtype) -> str:
        return self._f.emit(f"{instruction} {self._type} {x} to {type_of(dtype, self._width)}")

    def _intrinsic(self, name: str, *operands: str, flag: bool = False) -> str:
        suffix = f"v{self._width}" * bool(self._width) + ("f" if self._real else "i") + str(self._bits)
        arguments = [*((self._type, x) for x in operands), *[("i1", "false")] * flag]
        return self._f.call(f"@llvm.{name}.{suffix}", self._type, *arguments)

    def _library(self, name: str, *operands: str) -> str:
        """Calls a function of the C library, in a loop over the lanes."""
        f, dtype, kind = self._f, self._dtype, type_of(self._dtype)
        name = f"@{name}f" if dtype == F32 else f"@{name}"
        if not self._width:
            return f.call(name, kind, *((kind, x) for x in operands))
        places = [f.local(self._width * dtype.itemsize) for _ in operands]
        for place, x in zip(places, operands, strict=True):
            f.store(dtype, place, x, self._width)

        def one_lane(offset: str) -> None:
            arguments = [(kind, f.load(dtype, f.offset(place, offset))) for place in places]
            f.store(dtype, f.offset(places[0], offset), f.call(name, kind, *arguments))

        f.loop("0", str(self._width * dtype.itemsize), dtype.itemsize, one_lane)
        return f.load(dtype, places[0], self._width)

    def _compare(self, name: str, a: str, b: str) -> str:
        if self._real:
            return self._binary(f"fcmp {'u' if name == 'ne' else 'o'}{name}", a, b)
        return self._binary(f"icmp {'' if name in ('eq', 'ne') else 's' if self._signed else 'u'}{name}", a, b)

    def _where(self, condition: str, a: str, b: str) -> str:
        return self._f.emit(f"select {type_of(BOOL, self._width)} {condition}, {self._type} {a}, {self._type} {b}")

    def _is(self, x: str, value: Any) -> str:
        return self._compare("eq", x, self._number(value))

    def add(self, a: str, b: str) -> str:
        return self._binary("fadd" if self._real else "or" if self._dtype == BOOL else "add", a, b)

    def sub(self, a: str, b: str) -> str:
        return self._binary("fsub" if self._real else "sub", a, b)

    def mul(self, a: str, b: str) -> str:
        return self._binary("fmul" if self._real else "mul", a, b)

    def neg(self, x: str) -> str:
        return self._f.emit(f"fneg {self._type} {x}") if self._real else self.sub(self._number(0), x)

    def _quotient(self, a: str, b: str) -> str:
        """Divides integers without trapping. The result is unspecified if `b` is zero."""
        if self._signed:
            negates = self._is(b, -1)
            b = self._where(negates, self._number(1), b)
        b = self._where(self._is(b, 0), self._number(1), b)
        # CPUs lack SIMD integer division. A double holds a 32-bit quotient accurately enough to truncate it.
        if self._width and self._bits <= 32:
            wide = Arithmetic(self._f, F64, self._width)
            exact = wide.div(*(self.convert_element_type(x, new_dtype=F64) for x in (a, b)))
            quotient = wide._cast("fptosi" if self._signed else "fptoui", exact, self._dtype)
        else:
            quotient = self._binary("sdiv" if self._signed else "udiv", a, b)
        return self._where(negates, self.neg(a), quotient) if self._signed else quotient

    def _is_positive_literal(self, x: str) -> bool:
        digits = x.removesuffix(")").split()[-1]
        return digits.isdigit() and int(digits) > 0

    def div(self, a: str, b: str) -> str:
        if self._real or self._is_positive_literal(b):
            return self._binary("fdiv" if self._real else "sdiv" if self._signed else "udiv", a, b)
        return self._where(self._is(b, 0), self._number(-1), self._quotient(a, b))

    def rem(self, a: str, b: str) -> str:
        if self._real:
            return self._library("fmod", a, b)
        return self.sub(a, self.mul(self.div(a, b) if self._is_positive_literal(b) else self._quotient(a, b), b))

    def _extreme(self, name: str, a: str, b: str) -> str:
        if self._dtype == BOOL:
            return self._binary("or" if name == "max" else "and", a, b)
        if not self._real:
            return self._intrinsic(("s" if self._signed else "u") + name, a, b)
        return self._where(
            self._compare("ne", a, a), a, self._where(self._compare("gt" if name == "max" else "lt", a, b), a, b)
        )

    def max(self, a: str, b: str) -> str:
        return self._extreme("max", a, b)

    def min(self, a: str, b: str) -> str:
        return self._extreme("min", a, b)

    def clamp(self, low: str, x: str, high: str) -> str:
        return self.min(self.max(x, low), high)

    def abs(self, x: str) -> str:
        return self._intrinsic("fabs", x) if self._real else self._intrinsic("abs", x, flag=True) if self._signed else x

    def sign(self, x: str) -> str:
        zero = self._number(0)
        below = self._where(self._compare("lt", x, zero), self._number(-1), x)
        return self._where(self._compare("gt", x, zero), self._number(1), below)

    def is_finite(self, x: str) -> str:
        return self._compare("lt", self.abs(x), self._number(np.inf))

    def square(self, x: str) -> str:
        return self.mul(x, x)

    def rsqrt(self, x: str) -> str:
        return self.div(self._number(1), self._intrinsic("sqrt", x))

    def logistic(self, x: str) -> str:
        return self.div(self._number(1), self.add(self._number(1), self._library("exp", self.neg(x))))

    def round(self, x: str, *, rounding_method: int) -> str:
        return self._intrinsic("rint" if rounding_method else "round", x)

    def integer_pow(self, x: str, *, y: int) -> str:
        if y < 0:
            return self.div(self._number(1), self.integer_pow(x, y=-y))
        if y < 2:
            return x if y else self._number(1)
        even = self.square(self.integer_pow(x, y=y // 2))
        return self.mul(even, x) if y % 2 else even

    def clz(self, x: str) -> str:
        return self._intrinsic("ctlz", x, flag=True)

    def _shift(self, instruction: str, x: str, by: str) -> str:
        fits = self._binary("icmp ult", by, self._number(self._bits))
        shifted = self._binary(instruction, x, self._where(fits, by, self._number(self._bits - 1)))
        return shifted if instruction == "ashr" else self._where(fits, shifted, self._number(0))

    def shift_left(self, x: str, by: str) -> str:
        return self._shift("shl", x, by)

    def shift_right_logical(self, x: str, by: str) -> str:
        return self._shift("lshr", x, by)

    def shift_right_arithmetic(self, x: str, by: str) -> str:
        return self._shift("ashr", x, by)

    def convert_element_type(self, x: str, *, new_dtype: Any) -> str:
        new = np.dtype(new_dtype)
        if new == self._dtype:
            return x
        if new == BOOL:
            return self._compare("ne", x, self._number(0))
        if self._real and new.kind != "f":
            return self._saturated(x, new)
        if new.kind == "f":
            widens = "fpext" if new == F64 else "fptrunc"
            return self._cast(widens if self._real else "sitofp" if self._signed else "uitofp", x, new)
        if self._dtype == BOOL or new.itemsize > self._dtype.itemsize:
            return self._cast("sext" if self._signed else "zext", x, new)
        return self._cast("trunc", x, new) if new.itemsize < self._dtype.itemsize else x

    def _saturated(self, x: str, new: np.dtype) -> str:
        """Converts a float to an integer, rounding towards zero and saturating. NaN becomes 0."""
        whole, limits = Arithmetic(self._f, new, self._width), np.iinfo(new)
        result = self._cast("fptosi" if new.kind == "i" else "fptoui", x, new)
        result = whole._where(self._compare("ge", x, self._number(limits.max + 1)), whole._number(limits.max), result)
        result = whole._where(self._compare("le", x, self._number(limits.min)), whole._number(limits.min), result)
        return whole._where(self._compare("ne", x, x), whole._number(0), result)


def _select(f: Function, width: int, dtypes: Sequence[np.dtype], which: str, *cases: str) -> str:
    index, values = Arithmetic(f, dtypes[0], width), Arithmetic(f, dtypes[1], width)
    if dtypes[0] == BOOL:
        return values._where(which, cases[-1], cases[0])
    result = cases[0]
    for i, case in enumerate(cases[1:], 1):
        result = values._where(index._compare("ge", which, index._number(i)), case, result)
    return result


_PARAMETERS = {"integer_pow": "y", "round": "rounding_method"}
_METHODS: dict[str, Callable[..., str]] = {name: x for name, x in vars(Arithmetic).items() if name[0] != "_"}
_METHODS["add_any"] = Arithmetic.add
for _method, _names in (
    (Arithmetic._compare, {name: name for name in _COMPARISONS}),
    (Arithmetic._binary, {name: name for name in ("and", "or", "xor")}),
    (Arithmetic._library, {name: name for name in _LIBM_FUNCTIONS}),
    (Arithmetic._intrinsic, _INTRINSICS),
):
    _METHODS |= {
        name: functools.partial(lambda m, word, x, *xs: m(x, word, *xs), _method, w) for name, w in _names.items()
    }

ELEMENTWISE = {*_METHODS, "select_n", "not", "bitcast_convert_type", "stop_gradient"}


def elementwise(
    f: Function, name: str, params: Any, dtypes: Sequence[np.dtype], result: np.dtype, width: int, *operands: str
) -> str:
    """Emits one elementwise primitive, for operands of the types `dtypes`."""
    if name == "select_n":
        return _select(f, width, dtypes, *operands)
    arithmetic = Arithmetic(f, dtypes[0], width)
    if name in ("convert_element_type", "stop_gradient"):
        return arithmetic.convert_element_type(operands[0], new_dtype=result)
    if name == "not":
        return arithmetic._binary("xor", operands[0], arithmetic._number(1 if result == BOOL else -1))
    if name == "bitcast_convert_type" and dtypes[0].itemsize == result.itemsize:
        return arithmetic._cast("bitcast", operands[0], result)
    if name == "pow":  # the exponent may be an integer
        operands = operands[0], Arithmetic(f, dtypes[1], width).convert_element_type(operands[1], new_dtype=result)
    if name not in _METHODS or (name == "mul" and result != dtypes[0]):
        raise Unsupported(f"the primitive {name}")
    if name in _PARAMETERS:
        return _METHODS[name](arithmetic, *operands, **{_PARAMETERS[name]: params[_PARAMETERS[name]]})
    return _METHODS[name](arithmetic, *operands)
