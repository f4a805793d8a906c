"""Lays out the tables of all soft bodies of a scene."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsleep._edits.arguments import Values, is_traced
from jaxsleep._matter import (
    CLUSTER,
    LATTICES,
    TOUCHES,
    Facets,
    Lattice,
    Matter,
    Particles,
    Pieces,
    Soft,
    Softness,
    Spot,
    Touch,
    Touches,
)
from jaxsleep._pool.lists import ceil_divide
from jaxsleep._weaving.adding import Added

_TABLES = {"particles": Particles, "matter": Matter, "facets": Facets, "touches": Touches, "pieces": Pieces}


def _blank(count: int, dtype: Any, value: Any, **shapes: tuple[int, ...]) -> Values:
    return {name: np.full((count, *shape), value, dtype) for name, shape in shapes.items()}


def _blank_tables(static: Softness, particles: int, slots: int, dtype: Any) -> dict[str, Values]:
    spare, count = particles - sum(body.vertices for body in static.bodies), len(static.bodies)
    clusters = static.face_clusters + ceil_divide(max(body.vertices for body in static.bodies) + spare, CLUSTER)
    facets, touches = static.faces + particles, (static.faces + particles) * TOUCHES
    numbers = dict.fromkeys(
        ("mass", "stiffness", "bending", "poisson", "internal_damping", "radius", "tear_strain"), ()
    )
    tables = {
        "particles": _blank(
            particles, dtype, 0, position=(3,), residual=(3,), velocity=(3,), rest=(3,), reaction=(3,), share=()
        )
        | _blank(particles, "int32", -1, soft=(), piece=(), member=(), holder=())
        | _blank(particles, bool, False, pinned=()),
        "matter": _blank(count, dtype, 0, **numbers, rates=(2,))
        | _blank(count, "int32", -1, clusters=(clusters, CLUSTER), torn=(2,))
        | _blank(count, bool, False, self_collision=()),
        "facets": _blank(facets, "int32", -1, particles=(3,), cell=()),
        "touches": _blank(touches, dtype, 0, spot=(Spot.size(),), gap=(), warm=(3,), load=(3,))
        | _blank(touches, "int32", -1, other=(), facet=(), pair=())
        | _blank(touches, "uint8", 0, flags=()),
        "pieces": _blank(slots, "int32", -1, soft=()) | _blank(slots, bool, False, pinned=()),
    }
    tables["facets"]["particles"][static.faces :] = np.arange(particles)[:, None]
    for name, d in LATTICES.items():
        if own := [body for body in static.bodies if body.dimension == d]:
            members, cells, hinges = np.max(
                [(body.vertices + spare, body.cells, body.hinges) for body in own], 0
            ).tolist()
            tables[name] = (
                _blank(len(own), "int32", -1, soft=(), members=(members,))
                | _blank(len(own), "int32", 0, cells=(d + 1, cells), hinges=(d + 2, hinges), hinge_cells=(2, hinges))
                | _blank(
                    len(own),
                    dtype,
                    0,
                    gradients=(d, d, cells),
                    memory=(d, d, cells),
                    measure=(cells,),
                    hinge_weights=(d + 2, hinges),
                )
            )
    return tables


def _soft(tables: dict[str, Values]) -> Soft:
    lattices = {name: Lattice(**tables[name]) for name in LATTICES if name in tables}
    return Soft(lattices=lattices, **{name: kind(**tables[name]) for name, kind in _TABLES.items()})


def blank_soft(static: Softness, particles: int, slots: int, dtype: Any) -> Soft:
    return _soft(_blank_tables(static, particles, slots, dtype))


def overlaid(table: Any, at: tuple[int, ...], values: Any) -> Any:
    """The table with these values in a block that starts there. Further axes start at 0."""
    shape = (1,) * (table.ndim - np.ndim(values)) + np.shape(values)
    block = tuple(slice(start, start + size) for start, size in zip((*at, *[0] * table.ndim), shape, strict=False))
    if is_traced((table, values)):
        return jnp.asarray(table).at[block].set(jnp.asarray(values, table.dtype).reshape(shape))
    table[block] = np.reshape(values, shape)
    return table


def lay_out(added: list[Added], ties: list[Values], static: Softness, spare: int, slots: int, dtype: Any) -> Soft:
    """Each of the `ties` has the `particle`, `holder` and `anchor` of one attachment."""
    tables = _blank_tables(static, sum(body.vertices for body in static.bodies) + spare, slots, dtype)

    def write(table: str, *at: int, **columns: Any) -> None:
        tables[table] |= {name: overlaid(tables[table][name], at, x) for name, x in columns.items()}

    face = 0
    for number, (outline, woven, particles, matter) in enumerate(added):
        first, members = static.particles(number).start, static.particles(number).start + woven.lattice["members"]
        write("particles", first, soft=np.full(outline.vertices, number), **particles)
        write("matter", number, **matter)
        write("facets", face, particles=first + woven.faces, cell=woven.face_cells)
        for start, facets in ((0, face + np.arange(outline.faces)), (static.face_clusters, static.faces + members)):
            write(
                "matter",
                number,
                start,
                clusters=np.pad(facets, (0, -len(facets) % CLUSTER), constant_values=-1).reshape(-1, CLUSTER),
            )
        pinned = np.bincount(woven.pieces, particles["pinned"]) > 0
        write("pieces", outline.slot, soft=np.full(len(pinned), number), pinned=pinned)
        row = sum(body.dimension == outline.dimension for body in static.bodies[:number])
        write(list(LATTICES)[outline.dimension - 1], row, soft=number, **woven.lattice | {"members": members})
        face += outline.faces
    for tie in ties:
        write("particles", tie["particle"], holder=tie["holder"])
        row = (static.faces + tie["particle"]) * TOUCHES
        write("touches", row, flags=Touch.USED | Touch.TIED, other=tie["holder"], spot=np.eye(3)[0])
        write("touches", row, 3, spot=tie["anchor"])
    return _soft(tables)


def grown(soft: Soft, static: Softness, particles: int, slots: int) -> Soft:
    """For one world. Every table grows at its end."""
    blank = blank_soft(static, particles, slots, soft.matter.mass.dtype)
    return jax.tree.map(lambda table, old: overlaid(table, (), old), blank, soft)
