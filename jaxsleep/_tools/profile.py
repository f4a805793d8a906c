"""Times the stages of a step."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxsleep._base.config import whole_number
from jaxsleep._base.text_table import TextTable
from jaxsleep._pipeline import stages
from jaxsleep._state.arguments import check_concrete
from jaxsleep._state.state import State, check_state, with_user


@dataclasses.dataclass(frozen=True, repr=False)
class Profile:
    """Holds the timings that `profile` measured."""

    milliseconds: dict[str, float]  # by stage
    subject: str

    def _table(self) -> TextTable:
        total = sum(self.milliseconds.values())
        rows = [[name, f"{ms:8.3f}", f"{ms / total:4.0%}"] for name, ms in (self.milliseconds | {"all": total}).items()]
        footer = "Each stage is called and lists its rows by itself, so step() is faster than their sum."
        return TextTable(f"One step of {self.subject}", ("stage", "ms", "share"), rows, footer)

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()


@functools.cache
def _in_place(name: str) -> Callable[[State], State]:
    """Compiles a stage that donates its input.

    Otherwise each call would copy the state, which for a quiet batch takes longer than the stage.
    """
    return jax.jit(getattr(stages, name), donate_argnums=0)


def profile(state: State, *, repeats: int = 9) -> Profile:
    """Times each stage of the next step of a state or a batch. Returns a printable table, with `.milliseconds`.

    Each figure is the median of `repeats` runs on a copy of the state. The first call compiles the stages.
    """
    check_state(state)
    check_concrete("profile", state)
    seconds: dict[str, list[float]] = {name: [] for name in stages.NAMES}
    for _ in range(1 + whole_number("repeats", repeats, 1)):
        copy = jax.block_until_ready(
            jax.tree.map(jnp.copy, state if state.static.hooks.names else with_user(state, None))
        )
        for name, runs in seconds.items():
            start = time.perf_counter()
            copy = jax.block_until_ready(_in_place(name)(copy))
            runs.append(time.perf_counter() - start)
    return Profile({name: 1e3 * statistics.median(runs[1:]) for name, runs in seconds.items()}, repr(state))
