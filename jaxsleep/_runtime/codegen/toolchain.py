"""Compiles functions for this processor in worker processes, and links the object files into this process."""

import concurrent.futures
import functools
import hashlib
import os
import pickle
import platform
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxsleep._runtime.codegen import cache
from jaxsleep._runtime.codegen.builder import Definition
from jaxsleep._runtime.codegen.ir import Unsupported

_WORKER = Path(__file__).with_name("worker.py")
_WORKER_SOURCE = _WORKER.read_bytes()
_BATCH = 100_000  # characters of small functions that are compiled together
_SHARED_LEAST = 3_000  # characters from which a shared function gets its own cache entry
_MOST_WORKERS = 8  # one process emits the IR, and cannot keep more workers busy

# XLA flushes denormal numbers to zero. Every thread must do the same, or results would depend on which runs a task.
_X86 = """
define internal void @pause() nounwind {
  call void @llvm.x86.sse2.pause()
  ret void
}
define internal void @restore_mode(i64 %mode) nounwind {
  %place = alloca i64
  store i64 %mode, ptr %place
  call void @llvm.x86.sse.ldmxcsr(ptr %place)
  ret void
}
define internal i64 @flush_denormals() nounwind {
  %place = alloca i64
  store i64 0, ptr %place
  call void @llvm.x86.sse.stmxcsr(ptr %place)
  %mode = load i64, ptr %place
  %flushing = or i64 %mode, 32832
  call void @restore_mode(i64 %flushing)
  ret i64 %mode
}
"""
_ARM = """
define internal void @pause() nounwind {
  call void @llvm.aarch64.hint(i32 1)
  ret void
}
define internal void @restore_mode(i64 %mode) nounwind {
  call void @llvm.aarch64.set.fpcr(i64 %mode)
  ret void
}
define internal i64 @flush_denormals() nounwind {
  %mode = call i64 @llvm.aarch64.get.fpcr()
  %flushing = or i64 %mode, 16777216
  call void @restore_mode(i64 %flushing)
  ret i64 %mode
}
"""
_ARCHITECTURES = {"x86_64": _X86, "aarch64": _ARM, "arm64": _ARM}


class Processor(NamedTuple):
    """Describes the host CPU as an LLVM target."""

    triple: str
    name: str
    features: str

    @property
    def vector_bytes(self) -> int:
        features = self.features.split(",")
        return 64 if "+avx512f" in features else 32 if "+avx" in features else 16


@functools.cache
def _llvm() -> Any:
    if os.name != "posix" or platform.machine() not in _ARCHITECTURES:
        raise Unsupported(f"{platform.system()} on {platform.machine()}")
    try:
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.check_jit_execution()
    except (ImportError, OSError) as error:
        raise Unsupported(f"a system on which llvmlite does not work ({error})") from error
    return llvm


@functools.cache
def processor() -> Processor:
    llvm = _llvm()
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


def key_of(*parts: object) -> str:
    """Hashes the parts into a cache key.

    The key also covers the LLVM version and every CPU feature, since code for one processor can crash another.
    """
    return hashlib.sha256(repr((_llvm().llvm_version_info, processor(), parts)).encode()).hexdigest()


def cores() -> int:
    """Returns the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _unit(definitions: Sequence[Definition]) -> str:
    own = {definition.name for definition in definitions}
    needs = {name: text for definition in definitions for name, text in definition.needs.items() if name not in own}
    return "\n".join([*needs.values(), *(definition.text for definition in definitions)])


class Compiler:
    """Compiles in the background while the caller emits more IR. Use it in a `with` block, which ends its workers."""

    def __init__(self) -> None:
        self.threads = concurrent.futures.ThreadPoolExecutor(min(cores(), _MOST_WORKERS))
        self.workers: dict[int, subprocess.Popen[bytes]] = {}  # by the thread that talks to each
        self.defined: set[str] = set()
        self.batch: list[Definition] = []
        runtime = Path(__file__).with_name("runtime.ll").read_text("utf-8") + _ARCHITECTURES[platform.machine()]
        self.objects = [self.threads.submit(self._shared, runtime)]

    def __enter__(self) -> "Compiler":
        return self

    def __exit__(self, *_: object) -> None:
        self.threads.shutdown(cancel_futures=True)
        for worker in self.workers.values():
            worker.kill()
            worker.communicate()

    def _compile(self, text: str) -> bytes:
        if threading.get_ident() not in self.workers:
            command = [sys.executable, "-P", str(_WORKER), *processor()]
            environment = os.environ | {"PYTHONPATH": str(Path(_llvm().__file__).parents[2])}
            pipes: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            self.workers[threading.get_ident()] = subprocess.Popen(command, env=environment, **pipes)
        worker: Any = self.workers[threading.get_ident()]
        try:
            pickle.dump(text, worker.stdin)
            worker.stdin.flush()
            return pickle.load(worker.stdout)
        except (EOFError, OSError, ValueError):
            report = worker.stderr.read().decode(errors="replace")[-2000:]
            raise RuntimeError(
                f"jaxsleep's compiler stopped. JAXSLEEP_BACKEND=xla runs without it.\n{report}"
            ) from None

    def _shared(self, text: str) -> bytes:
        key = key_of(_WORKER_SOURCE, text)
        if (code := cache.read(key)) is None:
            cache.write(key, code := self._compile(text))
        return code

    def define(self, definition: Definition, shared: bool) -> None:
        """Queues a definition. A large `shared` one, such as a kernel, is also cached separately for other programs."""
        if definition.name in self.defined:
            return
        self.defined.add(definition.name)
        if shared and len(definition.text) > _SHARED_LEAST:
            self.objects.append(self.threads.submit(self._shared, _unit([definition])))
            return
        self.batch.append(definition)
        if sum(len(each.text) for each in self.batch) > _BATCH:
            self._flush()

    def _flush(self) -> None:
        self.objects.append(self.threads.submit(self._compile, _unit(self.batch)))
        self.batch = []

    def finish(self, main: Definition) -> list[bytes]:
        """Adds the entry point, waits for the workers, and returns the object files."""
        self.batch.append(main._replace(name="@jaxsleep_main", text=main.text.replace(main.name, "@jaxsleep_main", 1)))
        self._flush()
        return [future.result() for future in self.objects]


@functools.cache
def _linker() -> Any:
    return _llvm().create_lljit_compiler(use_jit_link=True)


def link(name: str, objects: Sequence[bytes]) -> tuple[Any, int]:
    """Links a program into this process. Returns the library that keeps it loaded, and its FFI handler's address."""
    builder = _llvm().JITLibraryBuilder().add_current_process().export_symbol("jaxsleep_handler")
    for code in objects:
        builder.add_object_img(code)
    library = builder.link(_linker(), name)
    return library, library["jaxsleep_handler"]
