"""Imports the optional dependencies."""

import importlib
from types import ModuleType


def require(module: str, caller: str) -> ModuleType:
    """Imports an optional module, or raises an error that says that `caller` needs it and how to install it."""
    package = module.partition(".")[0]
    try:
        importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise  # it is installed, and its own error says more
        raise ModuleNotFoundError(
            f"{caller} needs {package}, which is part of the optional viewer extra. Install it with "
            f'`pip install {package}`, or with `pip install ".[viewer]"` in a clone of jaxsleep.',
            name=package,
        ) from None
    return importlib.import_module(module)
