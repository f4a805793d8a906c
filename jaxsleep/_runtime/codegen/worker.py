"""Compiles LLVM IR to object files in a worker process. It is run as a script, so that it starts without JAX.

LLVM's options are global, and llvmlite holds one lock for all its calls. A separate process leaves the options of other
libraries alone, and compiles in parallel with the other workers.
"""

import pickle
import sys

import llvmlite.binding as llvm

# The IR is already vectorised and scheduled. These passes would be slow, and gain almost nothing.
_OPTIONS = (
    "-disable-cgp",
    "-disable-branch-fold",
    "-disable-lsr",
    "-enable-misched=false",
    "-disable-machine-licm",
    "-disable-machine-sink",
    "-disable-machine-cse",
    "-disable-constant-hoisting",
)


def main() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    for option in _OPTIONS:
        llvm.set_option("", option)
    triple, name, features = sys.argv[1:]
    machine = llvm.Target.from_triple(triple).create_target_machine(name, features, 1, "pic", "small", jit=True)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        with llvm.create_context() as context, llvm.parse_assembly(pickle.load(sys.stdin.buffer), context) as module:
            module.triple, module.data_layout = triple, str(machine.target_data)
            module.verify()
            pickle.dump(machine.emit_object(module), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
