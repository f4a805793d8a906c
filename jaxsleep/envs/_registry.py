"""Makes environments by name."""

from typing import Any

from jaxsleep._state.arguments import suggestion
from jaxsleep.envs._clutter import Pick, Push
from jaxsleep.envs._env import Env
from jaxsleep.envs._locomotion import Ant, HalfCheetah, Hopper, Humanoid, Walker2d
from jaxsleep.envs._optional import require_gymnasium

_TASKS: dict[str, Any] = {task.__name__: task for task in (Hopper, Walker2d, HalfCheetah, Ant, Humanoid, Push, Pick)}
NAMES = tuple(_TASKS)


def make(name: str, **config: Any) -> Env:
    """Returns the environment with one of the `NAMES`. docs/guide/environments.md lists the keywords of each."""
    if name not in NAMES:
        raise ValueError(
            f"there is no environment {name!r}.{suggestion(str(name), NAMES)} The names are {', '.join(NAMES)}."
        )
    return _TASKS[name](**config)


def vector(name: str | Env, worlds: int, **config: Any) -> Any:
    """Returns a `gymnasium.vector.VectorEnv` of so many worlds. `name` may also be an `Env` of your own."""
    require_gymnasium()
    from jaxsleep.envs._vector import GymnasiumVector

    if isinstance(name, Env) and config:
        raise TypeError(f"an Env is already configured, so give {next(iter(config))} to its constructor")
    return GymnasiumVector(name if isinstance(name, Env) else make(name, **config), worlds)
