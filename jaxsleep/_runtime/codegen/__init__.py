"""Compiles a jaxpr with symbolic sizes to machine code, which XLA calls. Nothing here knows of physics."""
