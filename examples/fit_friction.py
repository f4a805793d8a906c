"""Fits friction and restitution to recorded tosses of a cube, by gradient descent through the simulator. Needs optax.

    python examples/fit_friction.py tosses.npz

The file holds `length` (toss,), and `position`, `orientation` (w, x, y, z), `velocity` and `angular_velocity` as
(toss, frame, ...), in SI units and the world frame, padded to one length. The cube and the frame rate are those of the
ContactNets recordings of Pfrommer, Halm and Posa. Without a file, the tosses are synthetic.
"""

import argparse
import zipfile
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxsleep as js

HALF_EXTENT, MASS, INERTIA = 0.0524, 0.37, 0.00081  # m, kg, kg m²
FRAME_RATE = 148  # per second
STEPS_PER_FRAME = 2
FITTED_FRAMES = 100  # by then nearly every cube lies still
START = {"friction": 0.5, "restitution": 0.3}
SYNTHETIC = {"friction": 0.2, "restitution": 0.15}

Surface = dict[str, float]


class Tosses(NamedTuple):
    length: np.ndarray
    position: np.ndarray
    orientation: np.ndarray
    velocity: np.ndarray
    angular_velocity: np.ndarray

    def pick(self, which: slice) -> "Tosses":
        return Tosses(*(x[which] for x in self))

    def table_height(self) -> float:
        """From where the cubes come to rest, since the tracking is off by about a millimetre."""
        return float(np.median(self.position[np.arange(len(self.length)), self.length - 1, 2])) - HALF_EXTENT


def read_tosses(path: str) -> Tosses:
    """Raises `ValueError` with the cause if the file is not in the layout above."""
    try:
        with np.lib.npyio.NpzFile(path) as file:
            if missing := [name for name in Tosses._fields if name not in file]:
                raise ValueError(f"it has no array {missing[0]!r}")
            tosses = Tosses(file["length"], *(file[name].astype("float32") for name in Tosses._fields[1:]))
    except (OSError, zipfile.BadZipFile) as error:
        raise ValueError(f"it does not open as an .npz archive ({error})") from None
    lead = (tosses.length.size, *tosses.position.shape[1:2])
    for name, array, size in zip(Tosses._fields[1:], tosses[1:], (3, 4, 3, 3), strict=True):
        if array.shape != (*lead, size):
            raise ValueError(f"{name} must have shape {(*lead, size)}, but has {array.shape}")
        if not np.isfinite(array).all():
            raise ValueError(f"{name} is not finite in toss {np.argwhere(~np.isfinite(array))[0, 0]}")
    if tosses.length.ndim != 1 or not np.isin(tosses.length, range(2, lead[1] + 1)).all() or lead[0] < 2:
        raise ValueError(f"length must list two or more tosses, each of 2 to {lead[1]} frames")
    return tosses._replace(length=tosses.length.astype("int32"))


def simulate(surface: Surface, table: float, toss: Tosses, frames: int) -> dict[str, jax.Array]:
    """One toss from its first frame, which is also the first of the result."""
    start = {name: getattr(toss, name)[0] for name in Tosses._fields[1:]}
    scene = js.Scene(dt=1 / (FRAME_RATE * STEPS_PER_FRAME))
    scene.add_body(js.Plane(), (0, 0, table), **surface)
    cube = scene.add_body(js.Box([HALF_EXTENT] * 3), mass=MASS, inertia=[INERTIA] * 3, **start, **surface)

    def observe(state: js.State) -> dict[str, jax.Array]:
        return {name: getattr(state.bodies, name)[cube.index] for name in start}

    _, path = js.rollout(scene.build(), (frames - 1) * STEPS_PER_FRAME, every=STEPS_PER_FRAME, observe=observe)
    return {name: jnp.concatenate([start[name][None], path[name]]) for name in start}


def errors(toss: Tosses, position: jax.Array, orientation: jax.Array) -> jax.Array:
    """Averaged over one toss: the position error in percent of the cube's width, and the rotation error in degrees."""
    frames = len(position)
    same_side = jnp.sign((orientation * toss.orientation[:frames]).sum(-1, keepdims=True))
    misses = position - toss.position[:frames], same_side * orientation - toss.orientation[:frames]
    offset, chord = (optax.safe_norm(miss, 1e-9, axis=-1) for miss in misses)
    both = jnp.stack([100 * offset / (2 * HALF_EXTENT), jnp.degrees(4 * jnp.arcsin(chord / 2))])
    return both.mean(1, where=(jnp.arange(frames) < toss.length)[None])


def toss_errors(surface: Surface, table: float, toss: Tosses, frames: int) -> jax.Array:
    path = simulate(surface, table, toss, frames)
    return errors(toss, path["position"], path["orientation"])


@jax.jit
def score(surface: Surface, table: float, tosses: Tosses) -> jax.Array:
    """The two errors of each whole toss."""
    return jax.vmap(lambda toss: toss_errors(surface, table, toss, len(toss.position)))(tosses)


def fit(tosses: Tosses, iterations: int = 40) -> Surface:
    table, frames = tosses.table_height(), min(FITTED_FRAMES, tosses.position.shape[1])
    optimiser = optax.adam(optax.cosine_decay_schedule(0.04, iterations), b1=0.6)

    @jax.jit
    def descend(surface: Surface, memory: optax.OptState, tosses: Tosses) -> tuple[Surface, optax.OptState, jax.Array]:
        each = jax.value_and_grad(lambda surface, toss: toss_errors(surface, table, toss, frames).sum())
        losses, gradients = jax.vmap(each, (None, 0))(surface, tosses)
        # A cube that nearly tips over has a huge gradient, which says little. Clipping gives every toss a like say.
        gradient = {name: jnp.clip(g, -jnp.median(abs(g)), jnp.median(abs(g))).mean() for name, g in gradients.items()}
        update, memory = optimiser.update(gradient, memory)
        return {name: jnp.clip(surface[name] + update[name], 0.01, 1) for name in surface}, memory, losses.mean()

    surface = jax.tree.map(np.float32, START)
    memory = optimiser.init(surface)
    for iteration in range(iterations):
        moved, memory, loss = descend(surface, memory, tosses)
        if iteration % 10 == 0:
            print(f"iteration {iteration:2}: {describe(surface)}, loss {loss:.1f}", flush=True)
        surface = moved
    return {name: float(value) for name, value in surface.items()}


def synthetic_tosses(count: int = 64, frames: int = 100) -> Tosses:
    random = np.random.default_rng(0)
    turns = random.normal(size=(count, 1, 4))
    starts = Tosses(
        np.full(count, frames),
        random.uniform((0, 0, 0.11), (0, 0, 0.18), (count, 1, 3)),
        turns / np.linalg.norm(turns, axis=-1, keepdims=True),
        random.uniform((0.6, -0.5, -0.3), (1.4, 0.5, 0.3), (count, 1, 3)),
        random.normal(0, 3, (count, 1, 3)),
    )
    paths = jax.jit(jax.vmap(lambda toss: simulate(SYNTHETIC, 0.0, toss, frames)))(starts)
    paths["position"] += random.normal(0, 3e-4, (count, frames, 3)).astype("float32")  # the noise of a tracker
    return starts._replace(**jax.device_get(paths))


def describe(surface: Surface) -> str:
    return ", ".join(f"{name} {value:.3f}" for name, value in surface.items())


def summary(scores: np.ndarray) -> str:
    """Means with their standard errors."""
    mean, error = np.mean(scores, 0), np.std(scores, 0, ddof=min(1, len(scores) - 1)) / len(scores) ** 0.5
    return f"position {mean[0]:.1f} ± {error[0]:.1f}% of the width, rotation {mean[1]:.1f} ± {error[1]:.1f}°"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", nargs="?")
    path = parser.parse_args().file
    if path is None:
        print(f"No file was given, so these tosses are synthetic, made with {describe(SYNTHETIC)}.", flush=True)
        tosses = synthetic_tosses()
    else:
        try:
            tosses = read_tosses(path)
        except ValueError as error:
            parser.error(f"cannot use {path}: {error}. See --help for the layout.")
    fitted, held_out = tosses.pick(slice(0, None, 2)), tosses.pick(slice(1, None, 2))
    print(f"Fitting to {len(fitted.length)} tosses. ...", flush=True)
    surface = fit(fitted)
    print(f"Fitted: {describe(surface)}")
    for name, values in (("before", START), ("after", surface)):
        print(f"On the other {len(held_out.length)}, {name}: {summary(score(values, fitted.table_height(), held_out))}")


if __name__ == "__main__":
    main()
