"""MJCF and URDF files as people save them, and the list of what in them is not simulated."""

import itertools
import re
import struct
import sys
import tracemalloc

import numpy as np
import pytest
from scipy.spatial import ConvexHull

from jaxsleep._scene.models.compile import read_model
from jaxsleep._scene.models.unsupported import (
    simulated_actuators,
    simulated_equalities,
    simulated_geoms,
    simulated_tendons,
    unsupported,
)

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


def arm(in_joint="", in_link="", rest="", kind="revolute"):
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
    m, dropped = read_model(write("m.xml", SAVED[form](model("Füße & Zehen"))))
    assert m.body("Füße & Zehen").mass == 2
    assert dropped == unsupported(m) == []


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
    m, _ = read_model(write("ä b/m.xml", '<mujoco><include file="parts/top.xml"/></mujoco>'))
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
    r"c\.dae.*Convert it": meshed("c.dae"),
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
    m, dropped = read_model(write("m.urdf", arm('<limit lower="-1" upper="2" effort="3" velocity="0"/>', rest=rest)))
    assert [m.body(name).mass[0] for name in ("a", "b", "c", "tip")] == [2, 2, 2, 0]
    assert (m.eq_obj1id[0], m.eq_obj2id[0], *m.eq_data[0, :2]) == (m.joint("k").id, m.joint("j").id, 0.1, 2)
    assert m.jnt_actfrcrange[m.joint("j").id].tolist() == [-3, 3]
    assert dropped == unsupported(m) == []


def test_floating_joint_on_a_root_link_is_free(write):
    m, _ = read_model(write("m.urdf", arm('<origin xyz="1 2 3"/>', kind="floating")))
    assert m.qpos0.tolist() == [1, 2, 3, 1, 0, 0, 0]
    assert m.body("a").mass == 2


@pytest.mark.parametrize(
    ("inertial", "mass", "words"),
    [
        ("", 1e-3, "without mass"),
        (INERTIAL.replace('"1"', '"0"').replace('"2"', '"0"'), 1e-3, "without mass"),
        (INERTIAL.replace('"1"', '"0"'), 2, "without mass or inertia"),
        (INERTIAL.replace('ixx="1"', 'ixx="7"'), 2, "impossible moments"),
    ],
)
def test_unphysical_link_is_repaired_and_listed(write, inertial, mass, words):
    rest = link("c", inertial) + joint("k", "continuous", "b", "c")
    m, (phrase,) = read_model(write("m.urdf", arm(rest=rest)))
    assert m.body("c").mass == mass
    assert m.body("b").inertia.tolist() == [1, 1, 1]
    assert re.search(f"{words}.*'c'", phrase)


def test_collision_shapes_take_the_colour_of_visuals_that_need_not_load(write):
    write("c.dae", "<COLLADA/>")
    red, blue = '<material name="red"/>', '<material name="blue"><color rgba="0 0 1 1"/></material>'
    parts = (
        '<material name="red"><color rgba="1 0 0 1"/></material><mujoco><compiler discardvisual="false"/></mujoco>',
        link("a", shape("collision"), shape("visual", '<mesh filename="c.dae"/>', red), shape("visual", BOX, blue)),
        link("b", shape("visual", '<mesh filename="gone.stl"/>', '<material name="blue"/>'), shape("collision")),
        link("c", shape("visual", BOX, red), shape("collision")),
    )
    m, dropped = read_model(
        write("m.urdf", robot(*parts, joint("j", "fixed", "a", "b"), joint("k", "fixed", "a", "c")))
    )
    assert m.geom_rgba.tolist() == [[1, 0, 0, 1], [0, 0, 1, 1], [1, 0, 0, 1]]
    assert dropped == ["visual geometry of links ('a', 'b')", "visual meshes that do not exist ('gone.stl')"]


DROPPED = {
    "2 <transmission> elements": arm(rest="<transmission/><transmission/>"),
    "1 <gazebo> element": arm(rest='<gazebo><plugin file="$(find x)/y"/><sensor:camera/></gazebo>'),
    "1 <safety_controller> element": arm('<safety_controller k_velocity="1"/>'),
    "1 <contact> element": arm(in_link='<contact><lateral_friction value="1"/></contact>'),
    "1 <texture> element": arm(rest='<material name="m"><texture filename="gone.png"/></material>'),
    "1 <mujoco><equality> element": arm(rest="<mujoco><equality/></mujoco>"),
    "velocity limits of joints ('j')": arm('<limit lower="0" upper="1" velocity="2"/>'),
    "joint attributes ('spring_stiffness')": arm('<dynamics damping="1" spring_stiffness="2"/>'),
    "<mimic> on joint 'j' ignored": arm('<mimic joint="j"/>', kind="spherical"),
    "'NaN'": mjcf().replace("<geom", '<geom pos="nan 0 0"'),
    "<statistic> settings": mjcf(rest='<statistic extent="2"/>'),
}


@pytest.mark.parametrize("words", DROPPED)
def test_what_the_compiler_drops_is_listed(write, words):
    (phrase,) = read_model(write("m.xml", DROPPED[words]))[1]
    assert words in phrase


@pytest.mark.parametrize("limit", ['lower="0" upper="0"', 'lower="1" upper="-1"', 'effort="1"'])
def test_joint_with_an_empty_range_is_unlimited_and_listed(write, limit):
    m, dropped = read_model(write("m.urdf", arm(f"<limit {limit}/>")))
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
LIMITED = 'range="0 1" '
FEATURES = {
    "2 sensors": scene('<sensor><jointpos joint="j"/><clock/></sensor>'),
    "1 camera": scene(inside="<camera/>"),
    "1 light": scene(inside="<light/>"),
    "1 texture": scene('<asset><texture name="t" builtin="flat" width="1" height="1"/></asset>'),
    "1 skin": scene(SKIN),
    "flex equalities (#0); 1 flex object": scene(f"<worldbody>{FLEX}</worldbody>"),
    "1 explicit contact pair": scene('<contact><pair geom1="g" geom2="floor"/></contact>'),
    "2 custom fields": scene('<custom><numeric name="n" data="1"/><text name="t"><![CDATA[a\nb]]></text></custom>'),
    "user data": scene(geom='user="1"'),
    "<visual> settings": scene('<visual><map znear="1"/></visual>'),
    "gloss and glow of materials ('m')": scene('<asset><material name="m" reflectance="1"/></asset>'),
    "several colours on one body ('a')": scene(inside='<geom size="1" rgba="1 0 0 1"/>'),
    "options (cone, impratio, integrator)": scene('<option integrator="RK4" cone="elliptic" impratio="2"/>'),
    "options (fricmix, sleep_tolerance, solver)": scene('<option sleep_tolerance="1" solver="CG" fricmix="min"/>'),
    "fluid forces (density, wind)": scene('<option density="1" wind="1 0 0"/>'),
    "flags (warmstart, override)": scene('<option><flag warmstart="disable" override="enable"/></option>'),
    "SDF geoms ('g')": scene(TETRAHEDRON, geom='type="sdf" mesh="m"'),
    "height fields on moving bodies ('h')": scene(FIELD, inside='<geom name="h" type="hfield" hfield="h"/>'),
    "fluid shapes of geoms ('g')": scene(geom='fluidshape="ellipsoid"'),
    "contype and conaffinity bits above 14 of geoms ('g')": scene(geom='contype="32768"'),
    "torsional and rolling friction of geoms ('g')": scene(geom='condim="4"'),
    "priority of geoms (#2, #3, #4 and 1 more)": scene(inside='<geom size="1" priority="1"/>' * 4),
    "margin of geoms ('g'); gap of geoms ('g')": scene(geom='margin="0.1" gap="0.1"'),
    "solref and solimp of geoms ('g')": scene(geom='solref="0.1 1"'),
    "surface velocity of geoms ('g')": scene(geom='surfacevel="1 0 0 0 0 0"'),
    "adhesion of geoms ('g')": scene(geom='adhesion="1"'),
    "stiffness of free joints ('free')": scene(free='stiffness="1"'),
    "nonlinear stiffness of joints ('j')": scene(hinge='stiffness="1 2"'),
    "nonlinear damping of joints ('free')": scene(free='damping="1 2"'),
    "plastic springs of joints ('j')": scene(hinge='stiffness="1" springyield="1"'),
    "margin of joints ('j')": scene(hinge=LIMITED + 'margin="0.1"'),
    "solref and solimp of joints ('j')": scene(hinge='frictionloss="1" solreffriction="0.1 1"'),
    "actuatorgravcomp of joints ('j')": scene(hinge='actuatorgravcomp="true"'),
    "actuatorfrcrange of joints that a tendon or several actuators drive ('j')": driven(
        '<motor joint="j"/>' * 2, hinge='actuatorfrcrange="-1 1"'
    ),
    "spatial tendons ('rope')": scene(ROPE),
    "spring dead bands of tendons ('f')": scene(tendon='stiffness="1" springlength="0 1"'),
    "nonlinear stiffness of tendons ('f')": scene(tendon='stiffness="1 2"'),
    "nonlinear damping of tendons ('f')": scene(tendon='damping="1 2"'),
    "plastic springs of tendons ('f')": scene(tendon='stiffness="1" springyield="1"'),
    "margin of tendons ('f')": scene(tendon=LIMITED + 'margin="0.1"'),
    "solref and solimp of tendons ('f')": scene(tendon=LIMITED + 'solreflimit="0.1 1"'),
    "actuatorfrcrange of tendons ('f')": scene(tendon='actuatorfrclimited="true" actuatorfrcrange="-1 1"'),
    "inactive equalities (#0)": scene('<equality><weld body1="a" active="false"/></equality>'),
    "tendon equalities (#0)": scene('<equality><tendon tendon1="f"/></equality>'),
    "torquescale of welds (#0)": scene('<equality><weld body1="a" torquescale="2"/></equality>'),
    "solref and solimp of equalities (#0)": scene('<equality><joint joint1="j" solimp="0.5 0.6 0.1"/></equality>'),
    "muscles (#0)": driven('<muscle joint="j" lengthrange="0 1"/>'),
    "adhesion actuators (#0)": driven('<adhesion body="a" ctrlrange="0 1"/>'),
    "plugin actuators (#0); 1 plugin": driven('<plugin joint="j" plugin="mujoco.pid" instance="p"/>', PID),
    "actuators in disabled groups (#0)": driven('<motor joint="j" group="2"/>', '<option actuatorgroupdisable="2"/>'),
    "actuators on ball or free joints (#0)": driven('<motor joint="ball"/>'),
    "actuators on spatial tendons (#0); spatial tendons ('rope')": driven('<motor tendon="rope"/>', ROPE),
    "actuators on sites, slider-cranks or orientations (#0)": driven('<motor site="t"/>'),
    "actuators with activation dynamics (#0); activations in keyframes ('k')": driven(
        '<position joint="j" timeconst="1"/>', '<keyframe><key name="k" act="1"/></keyframe>'
    ),
    "actuators with a varying gain or a nonlinear bias (#0)": driven('<damper joint="j" kv="1" ctrlrange="0 1"/>'),
    "actuators with positive feedback (#0)": driven('<general joint="j" biastype="affine" biasprm="0 1 0"/>'),
    "actuators with a delay (#0)": driven('<motor joint="j" delay="0.01" nsample="5"/>'),
    "control history of actuators (#0)": driven('<motor joint="j" nsample="5"/>'),
    "damping of actuators (#0); armature of actuators (#0)": driven('<motor joint="j" damping="1" armature="1"/>'),
}


@pytest.mark.parametrize("phrases", FEATURES)
def test_feature_that_is_not_simulated_is_listed(write, phrases):
    assert unsupported(read_model(write("m.xml", FEATURES[phrases]))[0]) == phrases.split("; ")


def test_simulated_features_are_not_listed(write):
    rest = f"""<option timestep="0.01" gravity="0 0 -1"><flag contact="disable" sleep="enable"/></option>{FIELD}
    <worldbody><body mocap="true"><geom type="hfield" hfield="h"/></body></worldbody>
    <contact><exclude body1="a" body2="b"/></contact><keyframe><key time="1"/></keyframe>
    <equality><weld body1="a"/><weld body1="b" torquescale="0"/><connect site1="s" site2="t"/>
    <joint joint1="j" joint2="k" polycoef="0 1 2 0 0"/></equality>"""
    actuators = '<position joint="k" dampratio="1"/><velocity joint="k"/><motor tendon="f" gear="2" ctrlrange="0 1"/>'
    passive = LIMITED + 'stiffness="1" damping="1" armature="1" frictionloss="1"'
    text = driven(actuators, rest, hinge=passive, tendon=passive, geom='condim="1" contype="16384" friction="0.3"')
    m, dropped = read_model(write("m.xml", text))
    assert dropped == unsupported(m) == []
    assert all(
        mask(m).all() for mask in (simulated_actuators, simulated_equalities, simulated_geoms, simulated_tendons)
    )


def test_masks_tell_the_elements_apart(write):
    rest = (
        ROPE + FIELD + '<equality><tendon tendon1="f"/><joint joint1="j"/><weld body1="a" active="false"/></equality>'
    )
    actuators = '<motor tendon="rope"/><motor tendon="f"/><motor joint="free"/><motor jointinparent="k"/>'
    m, _ = read_model(write("m.xml", driven(actuators, rest, inside='<geom type="hfield" hfield="h"/>')))
    assert simulated_actuators(m).tolist() == [False, True, False, True]
    assert simulated_tendons(m).tolist() == [True, False]
    assert simulated_equalities(m).tolist() == [False, True, False]
    assert simulated_geoms(m).tolist() == [True, True, False, True, True]


def test_empty_model_has_empty_masks(write):
    m, dropped = read_model(write("m.xml", "<mujoco/>"))
    assert dropped == unsupported(m) == []
    for mask in (simulated_actuators, simulated_equalities, simulated_geoms, simulated_tendons):
        assert (mask(m).shape, mask(m).dtype) == ((0,), bool)
