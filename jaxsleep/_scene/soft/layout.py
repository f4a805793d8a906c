"""Lays out the tables of all soft bodies of a scene."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsleep._runtime.lists import ceil_divide
from jaxsleep._scene.soft.arguments import SoftBodyPlan
from jaxsleep._state.arguments import Values, is_traced
from jaxsleep._state.soft import (
    CLUSTER,
    FACET_CONTACTS,
    FEM_DIMENSIONS,
    Facets,
    FemMesh,
    Particles,
    Proxies,
    Soft,
    SoftContactFlag,
    SoftContactPoint,
    SoftContacts,
    SoftMaterials,
    SoftStatic,
)

_TABLES = {
    "particles": Particles,
    "materials": SoftMaterials,
    "facets": Facets,
    "contacts": SoftContacts,
    "proxies": Proxies,
}


def _blank(count: int, dtype: Any, value: Any, **shapes: tuple[int, ...]) -> Values:
    return {name: np.full((count, *shape), value, dtype) for name, shape in shapes.items()}


def _blank_tables(static: SoftStatic, particles: int, slots: int, dtype: Any) -> dict[str, Values]:
    spare, count = particles - sum(body.vertices for body in static.bodies), len(static.bodies)
    clusters = static.face_clusters + ceil_divide(max(body.vertices for body in static.bodies) + spare, CLUSTER)
    facets, contacts = static.faces + particles, (static.faces + particles) * FACET_CONTACTS
    numbers = dict.fromkeys(
        ("mass", "stiffness", "bending", "poisson", "internal_damping", "radius", "tear_strain"), ()
    )
    tables = {
        "particles": _blank(
            particles, dtype, 0, position=(3,), residual=(3,), velocity=(3,), rest=(3,), reaction=(3,), share=()
        )
        | _blank(particles, "int32", -1, soft=(), piece=(), member=(), holder=())
        | _blank(particles, bool, False, pinned=()),
        "materials": _blank(count, dtype, 0, **numbers, rates=(2,))
        | _blank(count, "int32", -1, clusters=(clusters, CLUSTER), torn=(2,))
        | _blank(count, bool, False, self_collision=()),
        "facets": _blank(facets, "int32", -1, particles=(3,), cell=()),
        "contacts": _blank(contacts, dtype, 0, spot=(SoftContactPoint.size(),), gap=(), warm=(3,), load=(3,))
        | _blank(contacts, "int32", -1, other=(), facet=(), pair=())
        | _blank(contacts, "uint8", 0, flags=()),
        "proxies": _blank(slots, "int32", -1, soft=()) | _blank(slots, bool, False, pinned=()),
    }
    tables["facets"]["particles"][static.faces :] = np.arange(particles)[:, None]
    for name, d in FEM_DIMENSIONS.items():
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
    fem_meshes = {name: FemMesh(**tables[name]) for name in FEM_DIMENSIONS if name in tables}
    return Soft(fem_meshes=fem_meshes, **{name: kind(**tables[name]) for name, kind in _TABLES.items()})


def blank_soft(static: SoftStatic, particles: int, slots: int, dtype: Any) -> Soft:
    """Returns empty soft-body tables with room for so many particles and body slots."""
    return _soft(_blank_tables(static, particles, slots, dtype))


def _write_block(table: Any, at: tuple[int, ...], values: Any) -> Any:
    """Writes `values` into the block of `table` that starts at `at`, and returns the table.

    Further axes start at 0. A NumPy table is changed in place, unless the values are traced.
    """
    shape = (1,) * (table.ndim - np.ndim(values)) + np.shape(values)
    block = tuple(slice(start, start + size) for start, size in zip((*at, *[0] * table.ndim), shape, strict=False))
    if is_traced((table, values)):
        return jnp.asarray(table).at[block].set(jnp.asarray(values, table.dtype).reshape(shape))
    table[block] = np.reshape(values, shape)
    return table


def lay_out(
    added: list[SoftBodyPlan], attachments: list[Values], static: SoftStatic, spare: int, slots: int, dtype: Any
) -> Soft:
    """Builds the soft-body tables of one world.

    Each of the `attachments` has a `particle`, a `holder` and an `anchor`.
    """
    tables = _blank_tables(static, sum(body.vertices for body in static.bodies) + spare, slots, dtype)

    def write(table: str, *at: int, **columns: Any) -> None:
        tables[table] |= {name: _write_block(tables[table][name], at, x) for name, x in columns.items()}

    face = 0
    for number, (sizes, mesh, particles, materials) in enumerate(added):
        first, members = static.particles(number).start, static.particles(number).start + mesh.fem_mesh["members"]
        write("particles", first, soft=np.full(sizes.vertices, number), **particles)
        write("materials", number, **materials)
        write("facets", face, particles=first + mesh.faces, cell=mesh.face_cells)
        for start, facets in ((0, face + np.arange(sizes.faces)), (static.face_clusters, static.faces + members)):
            write(
                "materials",
                number,
                start,
                clusters=np.pad(facets, (0, -len(facets) % CLUSTER), constant_values=-1).reshape(-1, CLUSTER),
            )
        pinned = np.bincount(mesh.pieces, particles["pinned"]) > 0
        write("proxies", sizes.slot, soft=np.full(len(pinned), number), pinned=pinned)
        row = sum(body.dimension == sizes.dimension for body in static.bodies[:number])
        write(list(FEM_DIMENSIONS)[sizes.dimension - 1], row, soft=number, **mesh.fem_mesh | {"members": members})
        face += sizes.faces
    for attachment in attachments:
        write("particles", attachment["particle"], holder=attachment["holder"])
        row = (static.faces + attachment["particle"]) * FACET_CONTACTS
        write(
            "contacts",
            row,
            flags=SoftContactFlag.USED | SoftContactFlag.ATTACHED,
            other=attachment["holder"],
            spot=np.eye(3)[0],
        )
        write("contacts", row, 3, spot=attachment["anchor"])
    return _soft(tables)


def grown(soft: Soft, static: SoftStatic, particles: int, slots: int) -> Soft:
    """Pads the soft-body tables of one world to larger capacities. Every table grows at its end."""
    blank = blank_soft(static, particles, slots, soft.materials.mass.dtype)
    return jax.tree.map(lambda table, old: _write_block(table, (), old), blank, soft)
