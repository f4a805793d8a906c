"""Builds the function for a loop, a branch or a whole program, and allocates its frame on the scratch stack."""

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxsleep._runtime.codegen.arrays import Affine, Buffer, Pointer
from jaxsleep._runtime.codegen.builder import LANES, Definition, Function
from jaxsleep._runtime.codegen.loops import LoopNest, Sink
from jaxsleep._runtime.codegen.sizes import Dim, Shape, Size, round_up

_ALIGNMENT = 64  # bytes


class Module(NamedTuple):
    """Holds what all functions of a program share."""

    symbols: Sequence[str]  # the named sizes, in the order in which they follow the thread team's pointer in `%context`
    vector_bytes: int
    define: Callable[[Definition, bool], None]  # receives each definition, and whether other programs may share it


class StackFrame(Function):
    """Builds a function that allocates its buffers in a frame on the scratch stack.

    `%arguments` is an array of pointers. The memory from `%stack` on belongs to the function and its callees.
    """

    def __init__(self, module: Module) -> None:
        super().__init__(("ptr %context", "ptr %arguments", "ptr %stack", "i64 %task"))
        self.module = module
        self.captured: dict[Pointer, int] = {}  # the caller's pointers, with their indices in `%arguments`
        self.peaks: set[Dim] = set()  # bytes; the stack size is the largest of these
        self.reset()

    def reset(self) -> None:
        """Forgets all buffers."""
        self.top, self.used = Pointer("%stack"), 0
        self.own: dict[Buffer, Pointer] = {}
        self.free: dict[Dim, list[Pointer]] = collections.defaultdict(list)

    def size_address(self, name: str) -> str:
        return self.offset("%context", 8 + 8 * self.module.symbols.index(name))

    def named_size(self, name: str) -> str:
        return self.pure(f"load i64, ptr {self.size_address(name)}")

    def pointer(self, pointer: Pointer, offset: Dim = 0) -> str:
        base = pointer.base
        if isinstance(base, Definition):
            self.module.define(base, False)
            base = self.refer(base)
        elif isinstance(base, int):
            base = self.pure(f"load ptr, ptr {self.offset('%arguments', 8 * base)}")
        return self.offset(base, self.size(pointer.offset + offset))

    def address(self, view: Affine, offset: Dim = 0) -> str:
        assert view.pointer is not None
        return self.pointer(view.pointer, view.offset + offset)

    def allocate(self, size: Dim) -> tuple[Buffer, Pointer]:
        room = round_up(size, _ALIGNMENT)
        if self.free[room]:
            pointer = self.free[room].pop()
        else:
            pointer, self.used = self.top, self.used + room
            self.top = (
                Pointer(self.pointer(pointer, room))
                if isinstance(room, Size)
                else Pointer(pointer.base, pointer.offset + room)
            )
        self.own[buffer := Buffer(size)] = pointer
        return buffer, pointer

    def release(self, buffer: Buffer) -> None:
        if buffer in self.own:
            self.free[round_up(buffer.size, _ALIGNMENT)].append(self.own.pop(buffer))

    def capture(self, view: Affine) -> Affine:
        """Rebases a view of the caller's onto an argument of this function, as in closure conversion."""
        if view.pointer is None or isinstance(view.pointer.base, Definition):
            return view
        number = self.captured.setdefault(view.pointer, len(self.captured))
        return Affine(view.dtype, view.offset, view.strides, view.buffer, Pointer(number))

    def run(self, definition: Definition, *arguments: tuple[str, str], shared: bool = False) -> None:
        self.module.define(definition, shared)
        self.call(definition.name, "void", *arguments)

    def run_loop(self, shape: Shape, sink: Sink, lanes: int = LANES, shared: bool = False) -> None:
        """Emits a loop nest over `shape` as a separate function, and calls it."""
        if 0 not in shape:
            nest = LoopNest(shape, sink, lanes)
            arguments = (
                ("i64", self.size(x)) if isinstance(x, Size) else ("ptr", self.pointer(*x)) for x in nest.arguments
            )
            self.run(nest.finish(), *arguments, shared=shared)

    def run_frame(self, callee: "StackFrame", tasks: str | None = None) -> None:
        """Calls `callee` once, or `tasks` times in parallel."""
        buffer, arguments = self.allocate(8 * max(len(callee.captured), 1))
        for pointer, number in callee.captured.items():
            self.do(f"store ptr {self.pointer(pointer)}, ptr {self.pointer(arguments, 8 * number)}")
        definition = callee.finish()
        given = ("ptr", "%context"), ("ptr", self.pointer(arguments)), ("ptr", self.pointer(self.top))
        self.module.define(definition, False)
        if tasks is None:
            self.call(definition.name, "void", *given, ("i64", "0"))
        else:
            self.call("@jaxsleep_share", "void", *given, ("i64", tasks), ("ptr", self.refer(definition)))
        self.peaks |= {self.used + peak for peak in callee.peaks | {callee.used}}
        self.release(buffer)
