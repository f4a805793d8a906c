"""MJCF and URDF files as people save them, and the errors for what in them is not simulated."""

import itertools
import re
import struct
import sys
import tracemalloc
import warnings

import jax
import mujoco
import numpy as np
import pytest
import trimesh
from scipy.spatial import ConvexHull

import jaxsleep as js
from jaxsleep._scene.models.compile import read_model
from jaxsleep._scene.models.unsupported import FEATURES, unsupported

pytestmark = pytest.mark.xdist_group("model_files")

BOX = '<box size="1 2 3"/>'
INERTIAL = '<inertial><mass value="2"/><inertia ixx="1" iyy="1" izz="1" ixy="0" ixz="0" iyz="0"/></inertial>'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, capfd):
    """Each test runs in an empty folder, and fails if MuJoCo prints or logs."""
    monkeypatch.chdir(tmp_path)
    for variable in ("ROS_PACKAGE_PATH", "AMENT_PREFIX_PATH"):
        monkeypatch.delenv(variable, raising=False)
    yield
    assert capfd.readouterr() == ("", "")
    assert not (tmp_path / "MUJOCO_LOG.TXT").exists()


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def cube(half, form="binary"):
    corners = half * np.array(list(itertools.product((-1.0, 1.0), repeat=3)))
    faces = [face if np.linalg.det(face) > 0 else face[::-1] for face in corners[ConvexHull(corners).simplices]]
    if form == "binary":  # some exporters start it like the other form
        records = (struct.pack("<12fH", 0, 0, 0, *face.flat, 0) for face in faces)
        return b"solid".ljust(80) + struct.pack("<I", len(faces)) + b"".join(records)
    loops = ("".join(f"vertex {x:e} {y:e} {z:e}\r\n" for x, y, z in face) for face in faces)
    return "solid c\r\n" + "".join(f"facet normal 0 0 0\r\nouter loop\r\n{v}endloop\r\nendfacet\r\n" for v in loops)


def mjcf(name="ball", rest=""):
    return f'<mujoco>\n<worldbody>\n<body name="{name}"><geom size="1" mass="2"/></body>\n</worldbody>\n{rest}</mujoco>'


def robot(*parts):
    return '<robot name="r">\n' + "\n".join(parts) + "\n</robot>"


def link(name, *parts):
    return f'<link name="{name}">{"".join(parts)}</link>'


def joint(name, kind, parent, child, rest=""):
    return f'<joint name="{name}" type="{kind}"><parent link="{parent}"/><child link="{child}"/>{rest}</joint>'


def shape(role, geometry=BOX, rest=""):
    return f"<{role}><geometry>{geometry}</geometry>{rest}</{role}>"


def meshed(*files):
    return robot(link("a", *(shape("collision", f'<mesh filename="{file}"/>') for file in files)))


def urdf(name="ball"):
    return robot(link(name, INERTIAL, shape("collision")))


def arm(in_joint='<limit upper="1"/>', in_link="", rest="", kind="revolute"):
    return robot(link("a", INERTIAL), link("b", INERTIAL, in_link), joint("j", kind, "a", "b", in_joint), rest)


def half_sizes(path):
    return pytest.approx(read_model(path)[0].geom_size[:, 0].tolist())


def declared(encoding, text):
    return f'<?xml version="1.0" encoding="{encoding}"?>\n{text}'


# Files

SAVED = {
    "utf-8": str.encode,
    "bom": lambda text: declared("UTF-8", text).encode("utf-8-sig"),
    "utf-16": lambda text: declared("UTF-16", text).encode("utf-16"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-8 that claims utf-16": lambda text: declared("utf-16", text).encode(),
    "latin-1": lambda text: declared("ISO-8859-1", text).encode("latin-1"),
    "windows-1252": lambda text: declared("windows-1252", text).encode("cp1252"),
    "gb18030": lambda text: declared("GB18030", text).encode("gb18030"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "loose comments": lambda text: ("\n<!-- © ---- -->\n" + declared("UTF-8", text)).encode(),
    "undeclared latin-1": lambda text: f"<!-- © -->{text}".encode("latin-1"),
    "unknown declaration": lambda text: declared("klingon", text).encode(),
    "banner comments": lambda text: text.replace("\n", "\n<!----- part ----->", 2).encode(),
    "tight attributes": lambda text: text.replace('" ', '"').encode(),
}


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("model", [mjcf, urdf])
def test_encodings_and_line_ends(write, model, form):
    m, dropped, _ = read_model(write("m.xml", SAVED[form](model("Füße & Zehen"))))
    assert m.body("Füße & Zehen").mass == 2
    assert not dropped and not unsupported(m)


@pytest.mark.parametrize("name", ["m.mjcf", "m.urdf", "M.URDF", "m", "my models/größe 模型.xml"])
@pytest.mark.parametrize("model", [mjcf, urdf])
def test_content_decides_the_format_whatever_the_path(write, monkeypatch, tmp_path, model, name):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    for path in (write(name, model()), name, f"~/{name}"):
        assert read_model(path)[0].body("ball").mass == 2


def test_nested_includes_have_their_own_encodings_and_folders(write):
    write("ä b/parts/top.xml", '<mujocoinclude><include file="deep\\leg.xml"/><include file="x.xml"/></mujocoinclude>')
    leg = '<mujoco><asset><mesh file="c.stl"/></asset><worldbody><include file="toe.xml"/></worldbody></mujoco>'
    write("ä b/parts/deep/leg.xml", SAVED["utf-16"](leg))
    write("ä b/parts/deep/toe.xml", SAVED["windows-1252"]('<mujoco><geom name="€" type="mesh" mesh="c"/></mujoco>'))
    write("ä b/parts/deep/c.stl", cube(3))
    write("ä b/x.xml", mjcf())
    m, *_ = read_model(write("ä b/m.xml", '<mujoco><include file="parts/top.xml"/></mujoco>'))
    assert m.geom("€").size == pytest.approx(3)
    assert m.body("ball").mass == 2


def test_attached_model_is_read_like_the_main_one(write):
    write("parts/hand.xml", SAVED["latin-1"](mjcf("Fuß")))
    attach = '<worldbody><attach model="hand" body="Fuß" prefix="l/"/></worldbody>'
    path = write("m.xml", f'<mujoco><asset><model name="hand" file="parts/hand.xml"/></asset>{attach}</mujoco>')
    assert read_model(path)[0].body("l/Fuß").mass == 2


@pytest.mark.parametrize("form", ["binary", "ascii"])
@pytest.mark.parametrize(
    ("compiler", "file"),
    [("", "my meshes\\c.STL"), ('meshdir="my meshes"', "c.STL"), ('assetdir="my meshes" strippath="true"', "x/c.STL")],
)
def test_mjcf_mesh_paths(write, compiler, file, form):
    write("m/my meshes/c.STL", cube(2, form))
    rest = f'<asset><mesh file="{file}"/></asset><worldbody><geom type="mesh" mesh="c"/></worldbody>'
    assert half_sizes(write("m/m.xml", f"<mujoco><compiler {compiler}/>{rest}</mujoco>")) == [2]


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("package://bot/meshes/c.stl", "ws/bot/meshes/c.stl"),
        ("package://bot\\meshes\\c.stl", "ws/bot/meshes/c.stl"),
        ("package://sibling/my%20c.stl", "ws/sibling/my c.stl"),
        ("package://renamed/meshes/c.stl", "ws/bot/meshes/c.stl"),
        ("package://far/c.stl", "ros/group/far/c.stl"),
        ("package://far/c.stl", "install/share/far/c.stl"),
        ("{uri}/ä%20b/c.stl", "ä b/c.stl"),
        ("..\\meshes\\c.stl", "ws/bot/meshes/c.stl"),
    ],
)
def test_urdf_mesh_paths(write, tmp_path, monkeypatch, name, file):
    monkeypatch.setenv("ROS_PACKAGE_PATH", str(tmp_path / "ros"))
    monkeypatch.setenv("AMENT_PREFIX_PATH", str(tmp_path / "install"))
    write(file, cube(2))
    assert half_sizes(write("ws/bot/urdf/m.urdf", meshed(name.format(uri=tmp_path.as_uri())))) == [2]


@pytest.mark.parametrize("form", ["binary", "ascii"])
def test_meshes_of_one_name_stay_apart(write, form):
    write("bot-main/package.xml", "<package><name>bot</name></package>")
    write("bot-main/c.stl", cube(1, form))
    write("hand/c.stl", cube(2, form))
    assert half_sizes(write("bot-main/m.urdf", meshed("package://bot/c.stl", "package://hand/c.stl"))) == [1, 2]
    with pytest.raises(FileNotFoundError, match="package://foot/c.stl"):
        read_model(write("bot-main/m.urdf", meshed("package://bot/c.stl", "package://foot/c.stl")))


def test_edited_mesh_is_read_again(write):
    for half in (1, 2):
        write("c.stl", cube(half))
        assert half_sizes(write("m.urdf", meshed("c.stl"))) == [half]


# Errors


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, r"m\.xml' does not exist"),
        (mjcf(rest='<include file="gone.xml"/>'), r"include file 'gone.xml' in line 5 of 'm.xml'.*Looked for"),
        (mjcf(rest='<compiler meshdir="d"/><asset><mesh file="c.stl"/></asset>'), r"'c.stl'.*Looked for.*d.+c\.stl"),
        (meshed("package://p/c.stl"), r"'package://p/c.stl' in line 2.*Looked for.*ROS_PACKAGE_PATH"),
    ],
)
def test_missing_file_is_named(write, content, words):
    if content:
        write("m.xml", content)
    with pytest.raises(FileNotFoundError, match=f"^cannot load 'm.xml': .*{words}"):
        read_model("m.xml")


BROKEN = {
    "is empty": " \n",
    "not XML text": b"PK\x03\x04\xff\x00",
    "starts with <sdf>": "<sdf/>",
    "Load the file that includes it": "<mujocoinclude/>",
    "line 4 of 'm.xml': mismatched tag": mjcf().replace("</body>", "").replace("\n", "\r"),
    "ends too early": mjcf().removesuffix("</mujoco>"),
    "line 3 of 'm.xml': the file ends too early.*complete copy": mjcf().partition("mass")[0],
    "line 1 of 'm.xml': it declares an entity": '<!DOCTYPE mujoco [<!ENTITY a SYSTEM "part.xml">]>' + mjcf(rest="&a;"),
    "line 3 of 'm.xml': an attribute of <geom> is given twice": mjcf().replace('mass="2"', 'size="2"'),
    "line 3 of 'm.xml': an attribute of <geom>.*quotes": mjcf().replace('"1"', "1 1 1"),
    "second root": mjcf() + mjcf(),
    "starts with <collada>": "<COLLADA><never></closed>",
    "colour.*line 4 of 'part.xml'": mjcf(rest='<include file="part.xml"/>'),
    "colour.*'geom', line 4 of 'part.xml'": mjcf(rest='<asset><model file="part.xml"/></asset>'),
    "mass.*'x'.*line 7 of 'm.xml'": mjcf(rest='<worldbody>\n\n<body name="x"><joint/></body></worldbody>'),
    "includes itself": mjcf(rest='<include file="m.xml"/>'),
    "attaches itself": mjcf(rest='<asset><model file="m.xml"/></asset>'),
    "nested more deeply": mjcf(rest="<body>" * 2000 + "</body>" * 2000),
    "xacro file, with a macro in line 2": robot('<xacro:include filename="x"/>'),
    "xacro file, with a macro in line 3": arm(in_link=shape("collision", '<sphere radius="${r}"/>')),
    "no <link>": robot(),
    "size.*line 2 of 'm.xml'": robot(link("a", shape("collision", '<box size="1 1"/>'))),
    r"c\.dae.*damaged.*line 2": meshed("c.dae"),
    "<origin> in line 4 of 'm.xml' has the attribute 'pos'.*xyz, rpy": arm('<origin pos="0 0 1"/>'),
    "<limit> in line 4 of 'm.xml' has the attribute 'uper'": arm('<limit uper="1"/>'),
    r"cut\.stl": meshed("cut.stl"),
    r"text\.stl.*damaged": meshed("text.stl"),
}


@pytest.mark.parametrize("words", BROKEN)
def test_broken_file_is_named_with_the_cause(write, words):
    write("part.xml", '<mujoco>\n<!--\n--><worldbody>\n<geom colour="red"/></worldbody></mujoco>')
    write("c.dae", "<COLLADA/>")
    write("cut.stl", cube(1)[:200])
    write("text.stl", cube(1, "ascii")[:110])
    write("m.xml", BROKEN[words])
    with pytest.raises(ValueError, match=f"^cannot load 'm.xml': .*{words}"):
        read_model("m.xml")


STARTS = {
    "zeros": b"",
    "random bytes": np.random.default_rng(0).bytes(2**16),
    "one long line": b"word " * 2**14,
    "another root": b"<COLLADA>" + b"<node/>" * 2**14,
}


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("name", ["huge.xml", "includes.xml", "attaches.xml"])
def test_huge_file_is_refused_without_being_read_whole(write, name, start):
    size = 200 * 10**6
    with write("huge.xml", STARTS[start]).open("r+b") as stream:
        stream.truncate(size)  # the rest is sparse
    write("includes.xml", mjcf(rest='<include file="huge.xml"/>'))
    write("attaches.xml", mjcf(rest='<asset><model file="huge.xml"/></asset>'))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="'huge.xml' is larger than 64 MiB.*right file"):
            read_model(name)
        assert tracemalloc.get_traced_memory()[1] < size / 2
    finally:
        tracemalloc.stop()


def test_folder_is_refused():
    with pytest.raises(ValueError, match="it is a folder"):
        read_model(".")


def test_missing_mujoco_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install mujoco-core.*pip install "\.\[models\]"'):
        read_model("m.xml")


# URDF


def test_fixed_links_stay_bodies_and_mimic_and_effort_are_kept(write):
    mimic = '<mimic joint="j" multiplier="2" offset="0.1"/>'
    rest = (
        link("c", INERTIAL) + joint("k", "continuous", "a", "c", mimic) + link("tip") + joint("f", "fixed", "c", "tip")
    )
    m, dropped, _ = read_model(write("m.urdf", arm('<limit lower="-1" upper="2" effort="3" velocity="0"/>', rest=rest)))
    assert [m.body(name).mass[0] for name in ("a", "b", "c", "tip")] == [2, 2, 2, 0]
    assert (m.eq_obj1id[0], m.eq_obj2id[0], *m.eq_data[0, :2]) == (m.joint("k").id, m.joint("j").id, 0.1, 2)
    assert m.jnt_actfrcrange[m.joint("j").id].tolist() == [-3, 3]
    assert not dropped and not unsupported(m)


def test_floating_joint_on_a_root_link_is_free(write):
    m, *_ = read_model(write("m.urdf", arm('<origin xyz="1 2 3"/>', kind="floating")))
    assert m.qpos0.tolist() == [1, 2, 3, 1, 0, 0, 0]
    assert m.body("a").mass == 2


@pytest.mark.parametrize(
    ("inertial", "mass", "words"),
    [
        ("", 1e-3, "without mass"),
        (INERTIAL.replace('"1"', '"0"').replace('"2"', '"0"'), 1e-3, "without mass"),
        (INERTIAL.replace('"1"', '"0"'), 2, "without mass or inertia"),
        (INERTIAL.replace('ixx="1"', 'ixx="7"'), 2, "impossible moments"),
        (INERTIAL.replace('ixy="0"', 'ixy="2"'), 2, "impossible moments"),
    ],
)
def test_unphysical_link_is_repaired_and_listed(write, inertial, mass, words):
    rest = link("c", inertial) + joint("k", "continuous", "b", "c")
    m, (phrase,), _ = read_model(write("m.urdf", arm(rest=rest)))
    assert m.body("c").mass == mass
    assert m.body("b").inertia.tolist() == [1, 1, 1]
    assert re.search(f"{words}.*'c'", phrase)


def test_m11_link_without_an_inertial_has_no_mass(write):
    rest = link("c", shape("collision", '<box size="0.3 0.3 0.3"/>')) + joint("k", "fixed", "b", "c")
    m, dropped, _ = read_model(write("m.urdf", arm('<limit upper="1"/>', rest=rest)))
    assert m.body("b").subtreemass == 2 and not dropped


def test_m13_rod_keeps_its_inertia_but_for_a_little_about_its_axis(write):
    rest = link("c", INERTIAL.replace('izz="1"', 'izz="0"')) + joint("k", "continuous", "b", "c")
    m, dropped, _ = read_model(write("m.urdf", arm('<limit upper="1"/>', rest=rest)))
    assert sorted(m.body("c").inertia) == pytest.approx([2e-4, 1, 1]) and not dropped


def test_collada_mesh_is_read_in_its_own_unit(write):
    text = trimesh.exchange.dae.export_collada(trimesh.creation.box((400, 400, 400))).decode()
    write("c.dae", re.sub("<up_axis>", '<unit name="millimeter" meter="0.001"/><up_axis>', text))
    assert half_sizes(write("m.urdf", meshed("c.dae"))) == [0.2]


def test_collision_shapes_take_the_colour_of_visuals_that_need_not_load(write):
    write("c.dae", "<COLLADA/>")
    red, blue = '<material name="red"/>', '<material name="blue"><color rgba="0 0 1 1"/></material>'
    parts = (
        '<material name="red"><color rgba="1 0 0 1"/></material><mujoco><compiler discardvisual="false"/></mujoco>',
        link("a", shape("collision"), shape("visual", '<mesh filename="c.dae"/>', red), shape("visual", BOX, blue)),
        link("b", shape("visual", '<mesh filename="gone.stl"/>', '<material name="blue"/>'), shape("collision")),
        link("c", shape("visual", BOX, red), shape("collision")),
    )
    m, dropped, _ = read_model(
        write("m.urdf", robot(*parts, joint("j", "fixed", "a", "b"), joint("k", "fixed", "a", "c")))
    )
    assert m.geom_rgba.tolist() == [[1, 0, 0, 1], [0, 0, 1, 1], [1, 0, 0, 1]]
    assert dropped == ["visual meshes that do not exist or cannot be read ('c.dae', 'gone.stl')"]


DROPPED = {
    "1 <contact> element": arm(in_link='<contact><lateral_friction value="1"/></contact>'),
    "1 <equality> element": arm(rest="<mujoco><equality/></mujoco>"),
    "<mimic> on joint 'j' ignored": arm('<mimic joint="j"/>', kind="spherical"),
    "'NaN'": mjcf().replace("<geom", '<geom pos="nan 0 0"'),
}


def test_what_other_programs_read_in_a_urdf_gets_no_remark(write):
    rest = '<transmission/><gazebo><plugin file="$(find x)/y"/><sensor:camera/></gazebo>'
    rest += '<material name="m"><texture filename="gone.png"/></material>'
    assert not read_model(write("m.urdf", arm('<limit upper="1"/><safety_controller k_velocity="1"/>', rest=rest)))[1]


@pytest.mark.parametrize("words", DROPPED)
def test_what_the_compiler_drops_is_listed(write, words):
    (phrase,) = read_model(write("m.xml", DROPPED[words]))[1]
    assert words in phrase


@pytest.mark.parametrize("limit", ['lower="0" upper="0"', 'lower="1" upper="-1"', 'effort="1"'])
def test_joint_with_an_empty_range_is_unlimited_and_listed(write, limit):
    m, dropped, _ = read_model(write("m.urdf", arm(f"<limit {limit}/>")))
    assert not m.jnt_limited[0]
    assert dropped == ["empty ranges of joints, which move freely instead ('j')"]


# What is not simulated


def scene(rest="", geom="", hinge="", inside="", tendon="", free=""):
    return f"""<mujoco><worldbody><site name="s"/><geom name="floor" type="plane" size="1 1 1"/>
    <body name="a" pos="0 0 3"><joint name="j" {hinge}/><geom name="g" size="1" {geom}/><site name="t"/>{inside}</body>
    <body name="b"><joint name="k" type="slide"/><joint name="ball" type="ball"/><geom size="1"/></body>
    <body><joint name="free" type="free" {free}/><geom size="1"/></body></worldbody>
    <tendon><fixed name="f" {tendon}><joint joint="j" coef="1"/></fixed></tendon>{rest}</mujoco>"""


def driven(actuators, rest="", **parts):
    return scene(f"<actuator>{actuators}</actuator>{rest}", **parts)


ROPE = '<tendon><spatial name="rope"><site site="s"/><site site="t"/></spatial></tendon>'
FIELD = '<asset><hfield name="h" nrow="2" ncol="2" size="1 1 1 1"/></asset>'
FLEX = '<flexcomp name="x" type="grid" count="2 2 1" dim="2" spacing="1 1 1"><edge equality="true"/></flexcomp>'
TETRAHEDRON = '<asset><mesh name="m" vertex="0 0 0 1 0 0 0 1 0 0 0 1"/></asset>'
SKIN = """<deformable><skin vertex="0 0 0 1 0 0 0 1 0" face="0 1 2">
<bone body="a" bindpos="0 0 0" bindquat="1 0 0 0" vertid="0 1 2" vertweight="1 1 1"/></skin></deformable>"""
PID = '<extension><plugin plugin="mujoco.pid"><instance name="p"/></plugin></extension>'
WRAPS = '<geom geom="h" sidesite="u"/><geom geom="i" sidesite="u"/>'
CHAIN = f'<tendon><spatial name="rope"><site site="s"/>{WRAPS}<site site="t"/></spatial></tendon>'
DRUMS = "".join(f'<geom name="{x}" type="cylinder" size="0.1 0.1" pos="{i + 2} 0 0"/>' for i, x in enumerate("hi"))
PAIR = '<contact><pair name="p" geom1="g" geom2="floor" %s/></contact>'
# Each entry has the name for `ignore`, the element that the error names, and the model.
LACKING = [
    ("flex", "#0", scene(f"<worldbody>{FLEX}</worldbody>")),
    ("plugins", "#0", driven('<plugin joint="j" plugin="mujoco.pid" instance="p"/>', PID)),
    ("sdf", "'g'", scene(TETRAHEDRON, geom='type="sdf" mesh="m"')),
    ("moving_height_fields", "'h'", scene(FIELD, inside='<geom name="h" type="hfield" hfield="h"/>')),
    ("filter_bits", "'g'", scene(geom='contype="32768" conaffinity="32768"')),
    ("surface_velocity", "'g'", scene(geom='surfacevel="1 0 0 0 0 0"')),
    ("geom_adhesion", "#2, #3, #4 and 1 more", scene(inside='<geom size="1" adhesion="1"/>' * 4)),
    ("solreffriction", "'p'", scene('<option cone="elliptic"/>' + PAIR % 'solreffriction="0.1 1"')),
    ("free_joint_springs", "'free'", scene(free='stiffness="1"')),
    ("nonlinear_springs", "'j'", scene(hinge='stiffness="1 2"')),
    ("nonlinear_springs", "'free'", scene(free='damping="1 2"')),
    ("nonlinear_springs", "'f'", scene(tendon='damping="1 2"')),
    ("plastic_springs", "'j'", scene(hinge='stiffness="1" springyield="1"')),
    ("dead_bands", "'f'", scene(tendon='stiffness="1" springlength="0 1"')),
    ("shared_force_ranges", "'j'", driven('<motor joint="j"/>' * 2, hinge='actuatorfrcrange="-1 1"')),
    ("shared_force_ranges", "'f'", scene(tendon='actuatorfrclimited="true" actuatorfrcrange="-1 1"')),
    ("wrapping_chains", "'rope'", scene(CHAIN, inside=DRUMS + '<site name="u" pos="3 2 0"/>')),
    ("actuator_delays", "#0", driven('<motor joint="j" delay="0.01" nsample="5"/>')),
    ("actuator_types", "#0", driven('<general joint="j" gaintype="user"/>')),
]


@pytest.mark.parametrize(("name", "element", "text"), LACKING, ids=[" ".join(x[:2]) for x in LACKING])
def test_what_would_change_the_motion_is_an_error_unless_it_is_ignored(name, element, text):
    words = f"{FEATURES[name]} ({element}). To load it without them, pass ignore=('{name}',)"
    with pytest.raises(ValueError, match=re.escape(words)):
        js.load_model(text)
    with warnings.catch_warnings(action="error"):
        assert len(js.load_model(text, ignore=[name]).models[0].joints) >= 4


def test_refused_model_leaves_the_scene_as_it_was():
    scene = js.load_model(mjcf())
    with pytest.raises(ValueError, match="flex"):
        scene.add_model(LACKING[0][2])
    with pytest.raises(ValueError, match="unknown feature 'flexes'.*'flex'"):
        scene.add_model(LACKING[0][2], ignore=["flexes"])
    with pytest.raises(ValueError, match='contacts must be "file" or "rigid"'):
        scene.add_model(mjcf("other"), contacts="soft")
    with pytest.raises(TypeError, match="a path, XML text, an MjModel or an MjSpec"):
        scene.add_model(None)
    assert len(scene.models) == len(scene.build().bodies.mass) == 1


def test_looks_and_solver_options_get_no_warning():
    rest = f"""<option solver="CG" iterations="3" tolerance="0.1"><flag warmstart="disable"/></option>{SKIN}{ROPE}
    <asset><texture name="t" builtin="flat" width="1" height="1"/><material name="m" reflectance="1"/></asset>
    <visual><map znear="1"/></visual><statistic extent="2"/><custom><numeric name="n" data="1"/></custom>
    <equality><weld body1="a" active="false"/></equality>"""
    with warnings.catch_warnings(action="error"):
        assert len(js.load_model(scene(rest, inside="<camera/><light/>", geom='user="1"')).models) == 1


# Other sources


def test_text_spec_and_compiled_model_give_the_state_that_the_file_gives(write):
    text = driven('<position joint="j" kp="3"/>', ROPE)
    wanted, compiled = js.load_model(write("m.xml", text)).build(), mujoco.MjModel.from_xml_string(text)
    scenes = [js.load_model(x) for x in (text, f"\ufeff\n{text}", mujoco.MjSpec.from_string(text), compiled)]
    compiled.body_mass[:] = 1  # too late
    for state in (scene.build() for scene in scenes):
        assert state.static == wanted.static and jax.tree.all(jax.tree.map(np.array_equal, state, wanted))
    assert js.get_body(js.load_model(compiled).build(), "a").mass == 1
    model = scenes[0].models[0]
    assert model.qpos0 == pytest.approx(compiled.qpos0) and model.joint_range == pytest.approx(compiled.jnt_range)


def test_empty_model_loads():
    assert not js.load_model("<mujoco/>").models[0].geoms
