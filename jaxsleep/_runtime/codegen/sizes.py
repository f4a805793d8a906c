"""Represents symbolic sizes as polynomials in named sizes. A static size is a plain `int`."""

import ast
import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

Dim = Any  # an int or a Size
Shape = tuple[Dim, ...]
SizeTable = tuple[list[str], list[list[int]]]  # the texts of monomials, and a row of coefficients for each size

_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Pow: operator.pow}
_FUNCTIONS: dict[str, Any] = {"floordiv": operator.floordiv, "mod": operator.mod, "max": max, "min": min}


class FunctionFactor(str):
    """Represents a factor that applies one of `_FUNCTIONS` to two sizes. It compares by text, like a named size."""

    function: str
    arguments: tuple[Dim, Dim]


class Size:
    """Represents a polynomial. `terms` maps each monomial, a sorted tuple of factors, to its coefficient."""

    __slots__ = ("terms", "text")

    def __init__(self, terms: dict[tuple[str, ...], int]) -> None:
        self.terms = dict(sorted(terms.items()))
        self.text = " + ".join("*".join((str(k), *factors)) for factors, k in self.terms.items())

    def __repr__(self) -> str:
        return self.text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __add__(self, other: Dim) -> Dim:
        return _collect([*self.terms.items(), *_terms(other)])

    def __mul__(self, other: Dim) -> Dim:
        return _collect((tuple(sorted(a + b)), j * k) for a, j in self.terms.items() for b, k in _terms(other))

    def __sub__(self, other: Dim) -> Dim:
        return self + -1 * other

    def __rsub__(self, other: Dim) -> Dim:
        return -1 * self + other

    def __neg__(self) -> Dim:
        return -1 * self

    def __pow__(self, power: int) -> Dim:
        return functools.reduce(operator.mul, [self] * power)

    __radd__, __rmul__ = __add__, __mul__


def _terms(size: Dim) -> Iterable[tuple[tuple[str, ...], int]]:
    return size.terms.items() if isinstance(size, Size) else [((), int(size))]


def _collect(terms: Iterable[tuple[tuple[str, ...], int]]) -> Dim:
    sums: dict[tuple[str, ...], int] = {}
    for factors, k in terms:
        sums[factors] = sums.get(factors, 0) + k
    sums = {factors: k for factors, k in sums.items() if k}
    return Size(sums) if any(sums) else sums.get((), 0)


def _applied(function: str, a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return _FUNCTIONS[function](a, b)
    factor = FunctionFactor(f"{function}({a}, {b})")
    factor.function, factor.arguments = function, (a, b)
    return Size({(factor,): 1})


def round_up(size: Dim, multiple: int) -> Dim:
    if all(k % multiple == 0 for _, k in _terms(size)):
        return size
    return _applied("floordiv", size + (multiple - 1), multiple) * multiple


@functools.cache
def _syntax(text: str) -> ast.expr:
    return ast.parse(text.replace("^", "**"), mode="eval").body


def _evaluate(node: Any, named: Callable[[str], Dim]) -> Dim:
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](_evaluate(node.left, named), _evaluate(node.right, named))
    if isinstance(node, ast.UnaryOp):
        return -_evaluate(node.operand, named)
    if isinstance(node, ast.Call):
        return _applied(node.func.id, *(_evaluate(x, named) for x in node.args))  # type: ignore[attr-defined]
    return named(node.id) if isinstance(node, ast.Name) else node.value


def evaluate(text: str, values: Mapping[str, int]) -> int:
    """Evaluates the text of a symbolic size, given the values of its names."""
    return _evaluate(_syntax(text), values.__getitem__)


def tabulate(sizes: Iterable[Dim]) -> SizeTable:
    """Writes each monomial once. A gradient has a thousand stack sizes, whose texts would take seconds to parse."""
    polynomials = [dict(_terms(size)) for size in sizes]
    monomials = sorted(set().union(*polynomials))
    rows = sorted([terms.get(factors, 0) for factors in monomials] for terms in polynomials)
    return ["*".join(factors) or "1" for factors in monomials], rows


def largest(table: SizeTable, values: Mapping[str, int]) -> int:
    """Evaluates the largest of the tabulated sizes, given the values of their names."""
    texts, rows = table
    monomials = [evaluate(text, values) for text in texts]
    return max(sum(map(operator.mul, row, monomials)) for row in rows)


@functools.cache
def _parse(text: str) -> Dim:
    return _evaluate(_syntax(text), lambda name: Size({(name,): 1}))


def size_of(dimension: Any) -> Dim:
    """Converts a JAX dimension, which may be symbolic, or the text of one."""
    return dimension if type(dimension) is int else _parse(str(dimension))


def is_static(sizes: Iterable[Dim]) -> bool:
    return not any(isinstance(size, Size) for size in sizes)
