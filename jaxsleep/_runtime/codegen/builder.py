"""Builds functions as textual LLVM IR. Each is named by the hash of its text, so equal ones are compiled once."""

import hashlib
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsleep._runtime.codegen.sizes import Dim, FunctionFactor, Size

LANES = 16
BOOL, I32, I64, F32, F64 = map(np.dtype, ("bool", "int32", "int64", "float32", "float64"))

_LONGEST_BLOCK = 160  # instructions; LLVM's compile time is superlinear in the length of a basic block
_NAMES = {BOOL: "i1", F32: "float", F64: "double"} | {
    np.dtype(f"{k}{n}"): f"i{8 * n}" for k in "iu" for n in (1, 2, 4, 8)
}


def type_of(dtype: np.dtype, width: int = 0) -> str:
    """Returns the LLVM type of a vector with `width` lanes. Throughout `codegen`, a width of 0 means a scalar."""
    return f"<{width} x {_NAMES[dtype]}>" if width else _NAMES[dtype]


def in_memory(dtype: np.dtype) -> np.dtype:
    """Returns the dtype in which values are stored: a byte for a boolean, and otherwise their own."""
    return np.dtype("uint8") if dtype == BOOL else dtype


def literal(value: Any, dtype: np.dtype, width: int = 0) -> str:
    """Formats an LLVM constant, as a splat if `width` is nonzero."""
    text = "0x" + struct.pack(">d", dtype.type(value)).hex() if dtype.kind == "f" else str(int(value))
    return f"splat ({_NAMES[dtype]} {text})" if width else text


class Definition(NamedTuple):
    """Holds the LLVM IR of a function or a global constant, and the declarations of the symbols that it uses."""

    name: str
    text: str
    declaration: str
    needs: dict[str, str]

    @classmethod
    def of_array(cls, array: np.ndarray) -> "Definition":
        data = array.tobytes()
        name, kind = "@c" + hashlib.sha256(data).hexdigest()[:24], f"constant [{len(data)} x i8]"
        escaped = "\\" + data.hex("\\") if data else ""
        return cls(name, f'{name} = {kind} c"{escaped}", align 64', f"{name} = external {kind}", {})


class Function:
    """Builds one LLVM function. An SSA value is represented by its text, which is a name or a literal."""

    def __init__(self, parameters: Sequence[str] = ()) -> None:
        self.parameters = list(parameters)
        self.lines: list[str] = []
        self.stack: list[str] = []
        self.needs: dict[str, str] = {}
        self.names = 0
        self.known: dict[str, str] = {}
        self.enter("entry")

    def name(self, prefix: str = "%v") -> str:
        self.names += 1
        return f"{prefix}{self.names}"

    def enter(self, label: str) -> None:
        """Starts a basic block."""
        self.lines.append(f"{label}:")
        self.label, self.block_start = label, len(self.lines)
        self.known.clear()

    def jump(self, label: str) -> None:
        self.lines.append(f"br label %{label}")

    def do(self, text: str) -> None:
        """Appends an instruction, and starts a new basic block if the present one is too long."""
        self.lines.append(text)
        if len(self.lines) - self.block_start > _LONGEST_BLOCK:
            self.jump(label := self.name("part"))
            self.enter(label)

    def emit(self, text: str) -> str:
        """Appends an instruction that has a result, and returns the name of that result."""
        name = self.name()
        self.do(f"{name} = {text}")
        return name

    def pure(self, text: str) -> str:
        """Emits an instruction without side effects, with common subexpression elimination within the basic block."""
        if text not in self.known:
            self.known[text] = self.emit(text)
        return self.known[text]

    def local(self, size: int) -> str:
        """Allocates `size` bytes on the machine stack."""
        self.stack.append(f"{(name := self.name())} = alloca [{size} x i8], align 64")
        return name

    def call(self, name: str, returns: str, *arguments: tuple[str, str]) -> str:
        """Calls a function that is defined elsewhere. Each argument is a pair of a type and a value."""
        self.needs[name] = f"declare {returns} {name}({', '.join(kind for kind, _ in arguments)})"
        text = f"call {returns} {name}({', '.join(f'{kind} {value}' for kind, value in arguments)})"
        if returns != "void":
            return self.emit(text)
        self.do(text)
        return ""

    def refer(self, definition: Definition) -> str:
        self.needs[definition.name] = definition.declaration
        return definition.name

    def finish(self) -> Definition:
        body = "\n".join([self.lines[0], *self.stack, *self.lines[1:], "ret void"])
        text = f"({', '.join(self.parameters)}) nounwind {{\n{body}\n}}"
        name = "@f" + hashlib.sha256(text.encode()).hexdigest()[:24]
        types = ", ".join(parameter.split()[0] for parameter in self.parameters)
        return Definition(name, f"define void {name}{text}", f"declare void {name}({types})", self.needs)

    # Sizes and addresses, as 64-bit integers.

    def integer(self, operation: str, a: str, b: str) -> str:
        """Emits a binary operation on i64 values, with constant folding of sums and products."""
        if operation in ("add", "mul") and a.isdigit() and b.isdigit():
            return str(int(a) + int(b) if operation == "add" else int(a) * int(b))
        if (operation, b) in (("add", "0"), ("mul", "1")) or (operation, a) == ("mul", "0"):
            return a
        if (operation, a) in (("add", "0"), ("mul", "1")) or (operation, b) == ("mul", "0"):
            return b
        if operation in ("smin", "smax"):
            return self.call(f"@llvm.{operation}.i64", "i64", ("i64", a), ("i64", b))
        return self.pure(f"{operation} i64 {a}, {b}")

    def named_size(self, name: str) -> str:
        raise NotImplementedError

    def size(self, size: Dim) -> str:
        """Emits the value of a size, which may be symbolic."""
        if not isinstance(size, Size):
            return str(size)
        total = "0"
        for factors, coefficient in size.terms.items():
            term = str(coefficient)
            for factor in factors:
                term = self.integer("mul", self._factor(factor), term)
            total = self.integer("add", total, term)
        return total

    def _factor(self, factor: str) -> str:
        if not isinstance(factor, FunctionFactor):
            return self.named_size(factor)
        a, b = map(self.size, factor.arguments)
        if factor.function in ("min", "max"):
            return self.integer(f"s{factor.function}", a, b)
        if b.isdigit() and int(b).bit_count() == 1:
            quotient = self.integer("ashr", a, str(int(b).bit_length() - 1))
        else:  # `sdiv` truncates, so a negative remainder subtracts one to give the floor
            quotient = self.integer(
                "add", self.integer("sdiv", a, b), self.integer("ashr", self.integer("srem", a, b), "63")
            )
        return quotient if factor.function == "floordiv" else self.integer("sub", a, self.integer("mul", quotient, b))

    def offset(self, pointer: str, by: Any) -> str:
        return pointer if str(by) == "0" else self.pure(f"getelementptr i8, ptr {pointer}, i64 {by}")

    # Memory and vectors.

    def load(self, dtype: np.dtype, pointer: str, width: int = 0) -> str:
        return self.from_memory(
            dtype, self.emit(f"load {type_of(in_memory(dtype), width)}, ptr {pointer}, align 1"), width
        )

    def store(self, dtype: np.dtype, pointer: str, value: str, width: int = 0) -> None:
        self.do(
            f"store {type_of(in_memory(dtype), width)} {self.to_memory(dtype, value, width)}, ptr {pointer}, align 1"
        )

    def from_memory(self, dtype: np.dtype, value: str, width: int) -> str:
        return (
            self.emit(f"icmp ne {type_of(in_memory(dtype), width)} {value}, zeroinitializer")
            if dtype == BOOL
            else value
        )

    def to_memory(self, dtype: np.dtype, value: str, width: int) -> str:
        if dtype != BOOL:
            return value
        return self.emit(f"zext {type_of(dtype, width)} {value} to {type_of(in_memory(dtype), width)}")

    def shuffle(self, kind: str, a: str, b: str, order: Sequence[int]) -> str:
        mask = ", ".join(f"i32 {i}" for i in order)
        return self.emit(f"shufflevector {kind} {a}, {kind} {b}, <{len(order)} x i32> <{mask}>")

    def splat(self, dtype: np.dtype, value: str, width: int) -> str:
        kind = type_of(dtype, width)
        if not value.startswith("%"):
            return f"splat ({type_of(dtype)} {value})"
        first = self.pure(f"insertelement {kind} poison, {type_of(dtype)} {value}, i32 0")
        return self.pure(f"shufflevector {kind} {first}, {kind} poison, <{width} x i32> zeroinitializer")

    # Control flow.

    def when(self, condition: str, body: Callable[[], Any]) -> None:
        then, end = self.name("then"), self.name("end")
        self.lines.append(f"br i1 {condition}, label %{then}, label %{end}")
        self.enter(then)
        body()
        self.jump(end)
        self.enter(end)

    def loop(
        self, start: str, stop: str, step: int, body: Callable[..., Any], carried: Sequence[tuple[str, str]] = ()
    ) -> list[str]:
        """Emits a loop that runs `values = body(counter, *values)` while the counter is below `stop`.

        `carried` has the type and the initial value of each, for the phi nodes.
        """
        if start.isdigit() and stop.isdigit() and int(stop) - int(start) <= step:
            values = [value for _, value in carried]
            return list(body(start, *values) or ()) if int(stop) > int(start) else values
        top, inside, end, before = self.name("top"), self.name("body"), self.name("end"), self.label
        carried = [("i64", start), *carried]
        counter, *values = names = [self.name() for _ in carried]
        self.jump(top)
        self.enter(top)
        first, continues = len(self.lines), self.name()
        self.lines += [
            *names,
            f"{continues} = icmp slt i64 {counter}, {stop}",
            f"br i1 {continues}, label %{inside}, label %{end}",
        ]
        self.enter(inside)
        results = list(body(counter, *values) or ())
        results.insert(0, self.emit(f"add i64 {counter}, {step}"))
        for i, (name, (kind, initial), result) in enumerate(zip(names, carried, results, strict=True)):
            self.lines[first + i] = f"{name} = phi {kind} [{initial}, %{before}], [{result}, %{self.label}]"
        self.jump(top)
        self.enter(end)
        return values
