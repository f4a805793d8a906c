"""Defines the status bits and the library's exceptions."""

import enum


class Status(enum.IntFlag):
    """Names the bits of `state.status`. They stay set until the world is reset, and `check` explains them."""

    CONTACT_OVERFLOW = 1
    BODY_OVERFLOW = 2
    NON_FINITE = 4
    INVALID_HANDLE = 8
    INVALID_VALUE = 16


class SimulationError(RuntimeError):
    """A world has a status bit set."""


class InvalidHandle(ValueError):
    """A handle, name or index stands for a body that does not exist any more."""


class FormatError(ValueError):
    """A file is not a state that this version can load."""
