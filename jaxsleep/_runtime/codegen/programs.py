"""Turns a function of arrays into an FFI target: traces it, lowers it, caches it on disk and links it."""

import contextlib
import ctypes
import functools
import gc
import hashlib
import marshal
import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jaxlib
import numpy as np

from jaxsleep._runtime.codegen import cache, toolchain
from jaxsleep._runtime.codegen.arrays import Affine, Buffer, Pointer, Table, dense_strides
from jaxsleep._runtime.codegen.control import emit
from jaxsleep._runtime.codegen.frames import Module, StackFrame
from jaxsleep._runtime.codegen.ir import Op, OpBlock, Var, remove_dead_code
from jaxsleep._runtime.codegen.operations import RULES
from jaxsleep._runtime.codegen.reader import JaxprReader, variable
from jaxsleep._runtime.codegen.scope import Scope
from jaxsleep._runtime.codegen.sizes import SizeTable, tabulate

WORLDS = "worlds"  # the named size along which a call is split into groups


def _source() -> tuple[str, ...]:
    """Returns a hash of the package's source, and the versions of the libraries that trace it."""
    paths = sorted(path for path in Path(__file__).parents[2].rglob("*") if path.suffix in (".py", ".ll"))
    text = b"".join(path.read_bytes() for path in paths)
    return hashlib.sha256(text).hexdigest(), jax.__version__, jaxlib.__version__, np.__version__


# The hash is taken on import, so that it describes the running code even if the files change later.
_SOURCE = _source()


class Signature(NamedTuple):
    """Gives the argument types of a program. Each dimension is a number or an expression in named sizes."""

    shapes: tuple[tuple[int | str, ...], ...]
    dtypes: tuple[Any, ...]
    symbols: tuple[str, ...]  # `WORLDS` comes first
    in_place: bool  # each result overwrites the argument with the same index


class CompiledCode(NamedTuple):
    """Holds the compiled form of a program, which is cached on disk."""

    objects: list[bytes]
    read: list[int]  # indices of the arguments that are read but not overwritten
    written: list[int]  # indices of the results that are written; any other is its argument, unchanged
    stack: SizeTable  # symbolic sizes in bytes; the largest is the scratch that one thread needs


class NativeProgram(NamedTuple):
    """Holds a program that is linked into this process and registered with XLA."""

    target: str  # FFI target name; it contains the cache key, so that JAX's own cache cannot confuse two programs
    code: CompiledCode
    handler: int
    library: Any


def _trace(function: Callable[..., Sequence[Any]], signature: Signature) -> tuple[list[Var], OpBlock]:
    scope = jax.export.SymbolicScope()
    shape_of = functools.cache(lambda shape: jax.export.symbolic_shape(", ".join(map(str, shape)), scope=scope))
    avals = map(jax.ShapeDtypeStruct, map(shape_of, signature.shapes), signature.dtypes)
    jaxpr, reader = jax.make_jaxpr(function)(*avals), JaxprReader({})
    arguments = list(map(variable, jaxpr.in_avals))
    return arguments, OpBlock(reader.ops, reader.read(jaxpr, arguments))


def _argument(v: Var, number: int) -> Table:
    strides = dense_strides(v.shape, v.dtype.itemsize)
    return Table(v.shape, Affine(v.dtype, 0, strides, Buffer(math.prod(v.shape) * v.dtype.itemsize), Pointer(number)))


@contextlib.contextmanager
def _gc_paused() -> Iterator[None]:
    """Pauses the garbage collector.

    Compiling creates millions of objects that all live until it ends, and scanning them would take a quarter of its
    time.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _compile(function: Callable[..., Sequence[Any]], signature: Signature) -> CompiledCode:
    with _gc_paused(), toolchain.Compiler() as compiler:
        arguments, block = _trace(function, signature)
        written = [i for i, v in enumerate(block.results) if not (signature.in_place and v.resolved() is arguments[i])]
        block.results = [block.results[i] for i in written]
        remove_dead_code(block)
        free, overwritten = set(block.free), written * signature.in_place
        read = [i for i, v in enumerate(arguments) if v in free and i not in overwritten]
        targets = [_argument(v, number) for number, v in enumerate(block.results)]
        given = {arguments[i]: _argument(arguments[i], number) for number, i in enumerate(read, len(targets))}
        given |= {arguments[i]: table for i, table in zip(overwritten, targets, strict=False)}
        f = StackFrame(Module(signature.symbols, toolchain.processor().vector_bytes, compiler.define))
        emit(Scope(f, block, given, [table.buffers[0] for table in targets]), block).write_results(
            block.results, targets
        )
        return CompiledCode(compiler.finish(f.finish()), read, written, tabulate(f.peaks | {f.used}))


class ProgramOutline(NamedTuple):
    """Summarises a jaxpr, for cache keys and for the choice of back end."""

    digest: str  # hash of the computation and its constants; it identifies a function with no name in the package
    operations: int
    has_rules: bool  # whether every primitive has a lowering rule


def outline(jaxpr: Any) -> ProgramOutline:
    """Reads a jaxpr into the IR and summarises it, without compiling it."""
    reader, names = JaxprReader({}), list[str]()
    numbers = {variable(aval): i for i, aval in enumerate(jaxpr.in_avals)}

    def value(v: Var) -> Any:
        v = v.resolved()
        return (
            numbers.setdefault(v, len(numbers)),
            v.shape,
            v.dtype.name,
            None if v.constant is None else v.constant.tobytes(),
        )

    def operation(op: Op) -> Any:
        names.append(op.name)
        # A scatter's update jaxpr follows from its name. A kernel's `repr` gives only its size, so use its digest.
        params = {key: x is None if "jaxpr" in key else getattr(x, "digest", x) for key, x in op.params.items()}
        return op.name, params, *map(value, op.inputs + op.variables + op.outputs), *map(described, op.blocks)

    def described(block: OpBlock) -> Any:
        return list(map(operation, block.ops)), list(map(value, block.results))

    whole = OpBlock(reader.ops, reader.read(jaxpr, list(numbers)))
    return ProgramOutline(toolchain.key_of(described(whole)), len(names), RULES.keys() >= set(names))


_loaded: dict[str, NativeProgram] = {}
_lock = threading.RLock()


def program_of(
    function: Callable[..., Sequence[Any]], signature: Signature, identity: Any, title: str
) -> NativeProgram:
    """Returns a function's native program, from memory, from the disk cache or by compiling it.

    The `repr` of `identity` must distinguish this function from every other in the package. A `title` is printed to a
    terminal when compilation starts.
    """
    key = toolchain.key_of(_SOURCE, jax.dtypes.canonicalize_dtype(np.float64), signature, identity)
    with _lock:
        if key in _loaded:
            return _loaded[key]
        if (content := cache.read(key)) is not None:
            code = CompiledCode(*marshal.loads(content))
        else:
            if title and sys.stderr is not None and sys.stderr.isatty():
                print(f"jaxsleep: compiling {title}, once for this set of features ...", file=sys.stderr, flush=True)
            code = _compile(function, signature)
            cache.write(key, marshal.dumps(tuple(code), 2))
            cache.trim()
        library, handler = toolchain.link(key, code.objects)
        program = _loaded[key] = NativeProgram(f"jaxsleep_{key}", code._replace(objects=[]), handler, library)
        pointer = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(handler)
        jax.ffi.register_ffi_target(program.target, jax.ffi.pycapsule(pointer), platform="cpu")
        return program
