"""Small robots: rows of links, two grippers, and random trees."""

import jaxsleep as js


def links_in_a_row(scene, joint, length, masses, reduced):
    """Joins level links that collide with nothing, from the origin along x. Returns them and their joints."""
    places = [(length * (i + 0.5), 0, 0) for i in range(len(masses))]
    links = scene.add_body(js.Box((length / 2, length / 10, length / 10)), places, mass=masses, collision_mask=0)
    parents = [None, *(links[i] for i in range(len(masses) - 1))]
    return links, [
        scene.add_joint(joint, parent, links[i], anchor=(length * i, 0, 0), reduced=reduced)
        for i, parent in enumerate(parents)
    ]


def _link(name, mass, shape=""):
    inertia = f'<inertia ixx="{mass * 2e-4}" iyy="{mass * 2e-4}" izz="{mass * 1e-4}" ixy="0" ixz="0" iyz="0"/>'
    inertial = f'<inertial><origin xyz="0 0 0.02"/><mass value="{mass}"/>{inertia}</inertial>'
    return f'<link name="{name}">{inertial}{shape}</link>'


def _hinge(name, parent, child, at, factor=None):
    mimic = "" if factor is None else f'<mimic joint="drive" multiplier="{factor}"/>'
    return (
        f'<joint name="{name}" type="revolute"><parent link="{parent}"/><child link="{child}"/><origin xyz="{at}"/>'
        f'<axis xyz="0 1 0"/><limit lower="-0.8" upper="0.8" effort="100" velocity="2"/>{mimic}</joint>'
    )


_PAD = '<collision><origin xyz="0 0 0.02"/><geometry><box size="0.01 0.03 0.04"/></geometry></collision>'
GRIPPER = "".join(
    [
        '<robot name="gripper"><link name="palm"/>',
        *(_link(f"{side}_finger", 0.03) + _link(f"{side}_pad", 0.02, _PAD) for side in ("left", "right")),
        _hinge("drive", "palm", "left_finger", "-0.03 0 0"),
        _hinge("left_tip", "left_finger", "left_pad", "0 0 0.06", -1),
        _hinge("right_base", "palm", "right_finger", "0.03 0 0", -1),
        _hinge("right_tip", "right_finger", "right_pad", "0 0 0.06", 1),
        "</robot>",
    ]
)

MOCAP_HAND = """
<mujoco>
  <option timestep="0.002"/>
  <default><joint type="slide" range="0 0.02" damping="50"/><geom type="box"/></default>
  <worldbody>
    <geom type="plane" size="1 1 1"/>
    <body name="mocap" mocap="true" pos="0 0 0.1"/>
    <body name="hand" pos="0 0 0.1"><freejoint/><geom size="0.04 0.02 0.01" mass="0.5"/>
      <body pos="-0.035 0 -0.05"><joint name="left" axis="1 0 0"/><geom size="0.005 0.01 0.04" mass="0.05"/></body>
      <body pos="0.035 0 -0.05"><joint name="right" axis="-1 0 0"/><geom size="0.005 0.01 0.04" mass="0.05"/></body>
    </body>
    <body name="cube" pos="0 0 0.02"><freejoint/><geom size="0.02 0.02 0.02" mass="0.1"/></body>
  </worldbody>
  <equality><weld body1="mocap" body2="hand"/></equality>
  <actuator><motor joint="left"/><motor joint="right"/></actuator>
</mujoco>
"""


def random_tree(random):
    """Returns the MJCF of a fixed or floating tree of 2 to 9 links, with hinges, sliders, ball joints and welds."""

    def numbers(count, size=1.0):
        return " ".join(map(str, random.normal(size=count) * size))

    def joint():
        kind, spring = random.choice(["hinge", "hinge", "slide", "ball"]), random.choice([0, 2])
        passive = f'stiffness="{spring}" damping="{0.01 * spring}" armature="{random.choice([0, 0.01])}"'
        return f'<joint type="{kind}" axis="{numbers(3)}" pos="{numbers(3, 0.1)}" {passive}/>'

    def body(link):
        joints = "<freejoint/>" if link == 0 and floats else joint() * (link == 0 or random.random() < 0.85)
        size = " ".join(map(str, random.uniform(0.04, 0.15, 3)))
        geom = f'<geom type="box" size="{size}" pos="{numbers(3, 0.1)}" quat="{numbers(4)}" contype="0"/>'
        children = "".join(body(child) for child, parent in enumerate(parents, 1) if parent == link)
        return f'<body pos="{numbers(3, 0.2)}" quat="{numbers(4)}">{joints}{geom}{children}</body>'

    parents, floats = [random.integers(link) for link in range(1, random.integers(2, 10))], random.random() < 0.5
    return f'<mujoco><option timestep="0.001"/><worldbody>{body(0)}</worldbody></mujoco>'
