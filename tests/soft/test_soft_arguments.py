"""The meshes of soft bodies, and what is said of bad ones. Nothing here compiles a step."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import jaxsleep as js
from jaxsleep._scene.soft.mesh import build_fem_mesh

pytestmark = pytest.mark.xdist_group("soft arguments")

CORNERS = np.r_[np.zeros((1, 3)), np.eye(3)]
SHEET = js.Cloth.sheet(0.5, vertices=3)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: js.Cloth(CORNERS, [[0, 1, 2], [1, 2, 4]]), ValueError, r"face 1 .*\[1, 2, 4\].*out of range"),
        (lambda: js.Cloth(CORNERS, [[0, 1, 2], [1, 2, -1]]), ValueError, "face 1 .*out of range"),
        (lambda: js.Cloth(CORNERS, [[0, 1, 2], [1, 3, 3]]), ValueError, "face 1 .*no area"),
        (lambda: js.Cloth(CORNERS, [[0, 1, 2], [1, 2, 3], [2, 1, 0]]), ValueError, "face 2 .*repeats"),
        (lambda: js.Cloth(CORNERS, [[0, 1, 2]]), ValueError, "vertex 3 .*in no face"),
        (lambda: js.Cloth(CORNERS, [[0, 1, 2, 3]]), ValueError, r"shape \(n, 3\)"),
        (lambda: js.Cloth(CORNERS, [[0, 1, 2.5]]), TypeError, "integers"),
        (lambda: js.SoftSolid(CORNERS, [[1, 0, 2, 3]]), ValueError, "tetrahedron 0 .*inverted"),
        (lambda: js.SoftSolid(CORNERS * (1, 1, 0), [[0, 1, 2, 3]]), ValueError, "tetrahedron 0 .*no volume"),
        (lambda: js.Rope(CORNERS[[0, 1, 1]]), ValueError, "segment 1 .*no length"),
        (lambda: js.Rope([(0, 0, 0), (0, np.nan, 0)]), ValueError, "vertex 1 .*finite"),
        (lambda: js.Rope(CORNERS[:1]), ValueError, "at least 2"),
        (lambda: js.Cloth.sheet(0.5, vertices=1), ValueError, "at least 2"),
    ],
)
def test_bad_mesh_names_its_element(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    ("soft", "keywords", "error", "message"),
    [
        (js.Sphere(1), {}, TypeError, "use add_body"),
        (SHEET, {"mass": 0}, ValueError, "mass of soft body 'a' must be positive"),
        (SHEET, {"pinned": [9]}, ValueError, "vertex 9.*from 0 to 8"),
        (SHEET, {"restitution": 1}, TypeError, "no keyword 'restitution'"),
        (SHEET, {"friction": -1}, ValueError, "friction"),
        (js.Cloth.sheet(0.5, stiffness=1e12), {}, ValueError, "too stiff.*times lower"),
        (js.SoftSolid.block(0.1, poisson=0.5), {}, ValueError, "poisson"),
    ],
)
def test_wrong_argument_is_explained_and_leaves_the_scene_as_it_was(soft, keywords, error, message):
    scene = js.Scene()
    with pytest.raises(error, match=message):
        scene.add_soft_body(soft, name="a", **keywords)
    assert scene.add_soft_body(SHEET, name="a").index == 0 and len(scene.build().particles.mass) == 9


@pytest.fixture(scope="module")
def pair():
    scene = js.Scene()
    scene.add_soft_body(SHEET, name="cloth")
    scene.add_body(js.Sphere(0.1), name="ball")
    return scene, scene.build()


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        (lambda _, s: js.set_body(s, "cloth", position=(0, 0, 1)), ValueError, "is soft.*set_soft_body"),
        (lambda _, s: js.set_soft_body(s, "cloth", vertices=[1, 1], pinned=True), ValueError, "vertex 1 .* twice"),
        (lambda _, s: js.set_soft_body(s, "ball", mass=1), ValueError, "one SoftBody"),
        (lambda _, s: js.set_soft_body(s, "cloth", stifness=1), TypeError, "Did you mean 'stiffness'"),
        (lambda _, s: js.set_soft_body(s, "cloth", stiffness=1e14), ValueError, "too stiff"),
        (lambda _, s: js.set_soft_body(s, "cloth", tear_strain=1), ValueError, "spare_particles"),
        (lambda _, s: js.set_soft_body(s, "cloth", attached_to="cloth"), ValueError, "rigid"),
        (lambda c, _: c.add_joint(js.BallJoint(), "ball", "cloth", anchor=(0, 0, 0)), ValueError, "add_attachment"),
        (lambda c, _: c.add_attachment("cloth", 0, None), ValueError, "pinned"),
    ],
)
def test_wrong_edit_is_explained(pair, edit, error, message):
    with pytest.raises(error, match=message):
        edit(*pair)


def test_traced_mistake_sets_a_status_bit_and_changes_nothing(pair):
    batch = jax.vmap(lambda mass: js.set_soft_body(pair[1], "cloth", mass=mass))(np.float32([2, -1, np.nan]))
    assert batch.status.tolist() == [0, js.Status.INVALID_VALUE, js.Status.INVALID_VALUE]
    assert batch.particles.mass.sum(1) == approx([2, 1, 1]) and batch.bodies.mass[:, 0] == approx([2, 1, 1])


def test_each_connected_part_of_a_mesh_is_a_piece_with_its_own_mass():
    scene = js.Scene()
    scene.add_soft_body(js.Cloth(np.r_[CORNERS[:3], 2 * CORNERS[:3] + 5], [[0, 1, 2], [3, 4, 5]]), mass=5)
    state = scene.build()
    assert state.particles.island.tolist() == [0, 0, 0, 1, 1, 1] and state.bodies.mass == approx([1, 4])


@given(counts=st.tuples(*[st.integers(2, 4)] * 3))
def test_block_is_filled_once_and_its_faces_point_outwards(counts):
    block = js.SoftSolid.block((0.1, 0.2, 0.3), vertices=counts)
    woven = build_fem_mesh(*block.mesh)
    assert woven.fem_mesh["measure"].sum() == approx(0.048)
    assert np.linalg.det(block.vertices[woven.faces]).sum() / 6 == approx(0.048)
    cubes = np.subtract(counts, 1)
    assert len(woven.faces) == 4 * (cubes * np.roll(cubes, 1)).sum()


@given(seed=st.integers(0, 99))
def test_flat_mesh_has_no_bending_energy(seed):
    flat = js.Cloth.sheet(0.5, vertices=4)
    vertices = flat.vertices + np.random.default_rng(seed).uniform(-0.07, 0.07, (16, 3)) * (1, 1, 0)
    lattice = build_fem_mesh(vertices, flat.faces).fem_mesh
    bends = (lattice["hinge_weights"][..., None] * vertices[lattice["members"]][lattice["hinges"]]).sum(0)
    assert len(bends) == 21 and bends == approx(0, abs=1e-9)


def test_sheet_on_a_cylinder_has_the_energy_of_a_plate():
    flat = js.Cloth.sheet(0.5, vertices=41)
    lattice, (x, y, _) = build_fem_mesh(*flat.mesh).fem_mesh, flat.vertices.T
    rolled = np.c_[2 * np.sin(x / 2), y, 2 * np.cos(x / 2)][lattice["members"]]
    assert ((lattice["hinge_weights"][..., None] * rolled[lattice["hinges"]]).sum(0) ** 2).sum() == approx(
        1 / 4, rel=0.03
    )
