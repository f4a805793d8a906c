"""Compiles a jaxpr with symbolic sizes to machine code, which XLA calls through its FFI. It knows no physics."""
