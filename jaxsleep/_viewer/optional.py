"""Imports the optional dependencies."""

import importlib
from types import ModuleType


def require(module: str, user: str) -> ModuleType:
    """The module, or an error that tells `user`'s caller how to install it."""
    package = module.partition(".")[0]
    try:
        importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise  # it is installed, and its own error says more
        raise ModuleNotFoundError(
            f"{user} needs {package}, which is part of the optional viewer extra. Install it with "
            f'`pip install {package}`, or with `pip install ".[viewer]"` in a clone of jaxsleep.',
            name=package,
        ) from None
    return importlib.import_module(module)
