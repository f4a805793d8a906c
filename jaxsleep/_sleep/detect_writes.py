"""Detects what the user wrote with `replace`, by comparing with copies kept from the last step."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsleep._base.status import Status
from jaxsleep._runtime.math import any_of
from jaxsleep._runtime.pool import Pool
from jaxsleep._state.bodies import WRITABLE
from jaxsleep._state.flags import Kind, Pending
from jaxsleep._state.state import State, with_bodies, with_fault, with_ledger


def _bits(x: Any, xp: Any = jnp) -> Any:
    # Comparing bits makes NaN equal itself. Zeros are normalised, so that their sign is no change.
    return xp.where(x == 0, xp.zeros_like(x), x).view(f"uint{8 * x.dtype.itemsize}")


def fingerprint(rows: dict[str, Any], xp: Any = jnp) -> Any:
    """Returns the bits of the writable fields of these rows, as `Bodies.seen` holds them."""
    return xp.concatenate([_bits(rows[name][:, None] if name == "mass" else rows[name], xp) for name in WRITABLE], 1)


def settings(state: Any, xp: Any = jnp) -> Any:
    """Returns gravity, the time step and the sleep settings, as `Ledger.seen` holds them."""
    sleep, dtype = state.sleep, state.dt.dtype
    scalars = state.dt, sleep.enabled.astype(dtype), sleep.linear, sleep.angular, -sleep.time
    return xp.concatenate([state.gravity, xp.stack(scalars, -1)], -1)


def moves(rows: dict[str, Array]) -> Array:
    """Returns whether each of these bodies has any linear or angular velocity."""
    return any_of(rows[name][..., i] != 0 for name in ("velocity", "angular_velocity") for i in range(3))


def is_running(worlds: State) -> Array:
    """Returns whether each world takes this step: it is not paused, and its time step is positive and finite."""
    return ~worlds.ledger.paused & (worlds.dt > 0) & jnp.isfinite(worlds.dt)


def notice_writes(original: State, pool: Pool, exposed: Any = True) -> State:
    """Wakes the bodies that were written to or that changed settings affect, and reports an invalid time step.

    Between the steps of one call the bodies are not `exposed` to the user, and need no comparing.
    """
    worlds = lax.stop_gradient(original)
    bodies, now, before = worlds.bodies, settings(worlds), worlds.ledger.seen
    gravity_changed = (now[:, :3] != before[:, :3]).any(1)
    # The time step sets the stiffness of contacts. Only stricter sleep settings can rule out a sleeper.
    all_changed = (now[:, 3] != before[:, 3]) | (now[:, 4:] < before[:, 4:]).any(1)

    def columns() -> list[tuple[Array, Array]]:
        """Pairs each writable field, as it lies in memory, with its columns of `seen`."""
        fields = [getattr(bodies, name).reshape(pool.size, -1) for name in WRITABLE]
        copies = jnp.split(bodies.seen, np.cumsum([field.shape[1] for field in fields[:-1]]), 1)
        return list(zip(fields, copies, strict=True))

    def react(old: dict[str, Array]) -> dict[str, Array]:
        differs = [_bits(field) != copy for field, copy in columns()]
        written = any_of(x.any(1) for x in differs) & bodies.alive & exposed
        affected = pool.spread(all_changed) | (pool.spread(gravity_changed) & (bodies.gravity_scale != 0))
        woken = bodies.mobile & (written | affected)
        kinematic = written & (bodies.kind == Kind.KINEMATIC)
        everything = Pending.VISIT | Pending.REFRESH | Pending.DISTURB
        return {
            "awake": jnp.where(kinematic, moves(vars(bodies)), old["awake"] | woken),
            "pending": old["pending"] | woken.astype("uint8") * Pending.VISIT | written.astype("uint8") * everything,
            "quiet_time": jnp.where(woken, 0, old["quiet_time"]),
            "residual": jnp.where(differs[0] & exposed, 0, old["residual"]),
        }

    def any_written(_: Array) -> Array:
        """Compares floats, which is quicker than comparing bits, and errs only by taking NaN for a change."""
        return any_of(((field != copy.view(field.dtype)) & bodies.alive[:, None]).any() for field, copy in columns())

    needed = pool.if_needed(exposed, any_written, jnp.bool_(False)) | (gravity_changed | all_changed).any()
    changes = pool.if_needed(needed, react, bodies.pick("awake", "pending", "quiet_time", "residual"))
    result = with_ledger(with_bodies(original, **changes), seen=now)
    return with_fault(result, Status.INVALID_VALUE, ~worlds.ledger.paused & ~is_running(worlds))
