"""Imports Gymnasium, which is an optional dependency."""

import importlib.util
from pathlib import Path


def require_gymnasium() -> Path:
    """Returns the folder of the `gymnasium` package, or raises an error that says how to install it."""
    if (found := importlib.util.find_spec("gymnasium")) is None or found.origin is None:
        raise ModuleNotFoundError(
            "this needs gymnasium, which is part of the optional envs extra. Install it with "
            '`pip install ".[envs]"` in a clone of jaxsleep.',
            name="gymnasium",
        )
    return Path(found.origin).parent
