"""Plays a recording into a viser scene, and keeps what viser would have sent to a browser."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxsleep._state.flags import Kind
from jaxsleep._viewer.camera import CAMERA, FIELD_OF_VIEW, occluders, opening_view
from jaxsleep._viewer.colliders import PlacedColliders, plane_normals, planes
from jaxsleep._viewer.joints import joint_lines
from jaxsleep._viewer.keyframe_schedule import Layer, redrawn, schedule
from jaxsleep._viewer.labels import anchors
from jaxsleep._viewer.meshes import is_sheet, mesh_instances, mesh_of
from jaxsleep._viewer.optional import require
from jaxsleep._viewer.recording import Recording
from jaxsleep._viewer.rotations import from_z_to, inverse, rotate, unit
from jaxsleep._viewer.soft import piece_slots, surface

_SUN = (-0.5, -0.65, 1.0)
_GROUND = (238, 240, 244)
_JOINT = (60, 64, 72)
_GLASS = 0.25  # the opacity of sensors, and of scenery that is in the way
# A batched mesh needs an instance, so an empty one gets a single instance without size.
_NOTHING = {
    "batched_positions": np.zeros((1, 3), "float32"),
    "batched_wxyzs": np.array([[1, 0, 0, 0]], "float32"),
    "batched_scales": np.zeros((1, 3), "float32"),
    "batched_colors": np.zeros((1, 3), "uint8"),
}
_NO_SURFACE = {"vertices": np.zeros((3, 3), "float32"), "faces": np.array([[0, 1, 2]], "uint32")}


@contextlib.contextmanager
def _silent_server() -> Iterator[Any]:
    """Runs a quiet viser server on a free loopback port for the block, since viser records only through one."""
    viser, console = require("viser", "show"), require("rich", "show").get_console()
    # viser prints banners even with verbose=False, and in a notebook they do not pass through sys.stdout.
    was_quiet, console.quiet = console.quiet, True
    try:
        server = viser.ViserServer(host="127.0.0.1", port=0, verbose=False)
        try:
            yield server
        finally:
            server.stop()
    finally:
        console.quiet = was_quiet


def _linear(colors: np.ndarray) -> np.ndarray:
    """Converts sRGB to linear light, in which viser takes the colours of instances."""
    return np.round(255 * (colors / 255) ** 2.2).astype("uint8")


class _Style(NamedTuple):
    """Identifies one batched mesh within a layer."""

    mesh: str | int
    glass: bool


class _ViserScene:
    """Holds the nodes of the scene. viser records an assignment to one only if it changes the value."""

    def __init__(
        self,
        server: Any,
        recording: Recording,
        placed: PlacedColliders,
        colors: np.ndarray,
        labels: list[tuple[str, int]],
    ) -> None:
        self.scene, self.recording, self.placed, self.colors = server.scene, recording, placed, colors
        self.view = opening_view(placed, recording.gravity[0])
        self.glass = occluders(placed, self.view)
        self.scene.add_frame("/world", show_axes=False, wxyz=inverse(from_z_to(self.view.up)))
        # viser's own light shines from its "up", and its player puts that light back at every rewind. So instead of
        # adding another, we call the sun's direction up, and give the camera the true one.
        self.scene.set_up_direction(_SUN)
        camera = server.initial_camera
        camera.position, camera.look_at, camera.up, camera.fov = CAMERA, (0, 0, 0), (0, 0, 1), FIELD_OF_VIEW

        # Nodes are named by number, because viser gives meaning to a slash in a node's name.
        self.planes = planes(placed)
        self.grids = {collider: self._add_grid(collider) for collider in np.flatnonzero(self.planes.any(0)).tolist()}
        self.labels = {
            slot: self.scene.add_label(f"/world/names/{slot}", name, anchor="bottom-center") for name, slot in labels
        }
        self.layers: dict[Layer, dict[_Style, Any]] = {}
        self.lines = self._to_view(joint_lines(recording)).astype("float32")
        if self.lines.size:
            self.joints = self.scene.add_line_segments("/world/joints", self.lines[0], _JOINT, thickness=0.006)
        self.soft_meshes = {
            slot: self.scene.add_mesh_simple(f"/world/soft/{slot}", **_NO_SURFACE, side="double", flat_shading=True)
            for slot in piece_slots(recording)
        }

    def _add_grid(self, collider: int) -> Any:
        metres = 10 ** np.round(np.log10(0.3 / self.view.scale))
        return self.scene.add_grid(
            f"/world/planes/{collider}",
            infinite_grid=True,
            fade_from="origin",
            fade_distance=16,
            cell_size=metres * self.view.scale,
            cell_color=(205, 210, 220),
            cell_thickness=0.7,
            section_size=10 * metres * self.view.scale,
            section_color=(175, 182, 196),
            plane_color=_GROUND,
            plane_opacity=self._plane_opacity(int(self.planes[:, collider].argmax()), collider),
            shadow_opacity=0.25,
        )

    def _plane_opacity(self, frame: int, collider: int) -> float:
        return 0 if self.glass[collider] else _GLASS if self.placed.sensor[frame, collider] else 0.7

    def _to_view(self, positions: np.ndarray) -> np.ndarray:
        # The bound keeps a body that has flown off within float32.
        return np.clip((positions - self.view.centre) * self.view.scale, -1e9, 1e9)

    def _instances(self, frame: int, colliders: np.ndarray) -> dict[_Style, dict[str, np.ndarray]]:
        """Returns the arrays of instances for each style that these colliders use."""
        placed, scale = self.placed, self.view.scale
        if self.recording.soft is not None:  # the box around a piece serves only to frame and to label it
            colliders = colliders & (self.recording.soft["number"][frame, placed.body[frame]] < 0)
        at = frame, np.flatnonzero(colliders & placed.visible[frame])
        if not len(at[1]):
            return {}
        position, orientation = self._to_view(placed.position[at]), unit(placed.orientation[at])
        axis, colors = rotate(orientation, np.array([0.0, 0, 1])), self.colors[at]
        glass = placed.sensor[at] | self.glass[at[1]] & (placed.kind[at] != Kind.DYNAMIC)
        found: dict[_Style, list[list[np.ndarray]]] = {}
        for instances in mesh_instances(placed.shape_kind[at], placed.size[at], placed.asset[at]):
            for is_glass in False, True:
                if (chosen := instances.chosen & (glass == is_glass)).any():
                    lifted = position + scale * np.reshape(instances.lift, (-1, 1)) * axis
                    columns = lifted, orientation, scale * instances.scale, _linear(instances.shade * colors)
                    found.setdefault(_Style(instances.mesh, is_glass), []).append(
                        [column[chosen] for column in columns]
                    )
        return {
            style: {
                name: np.concatenate(column).astype(blank.dtype)
                for (name, blank), column in zip(_NOTHING.items(), zip(*rows, strict=True), strict=True)
            }
            for style, rows in found.items()
        }

    def add_meshes(self, frame: int, layer: Layer, colliders: np.ndarray) -> None:
        nodes = self.layers.setdefault(layer, {})
        for style in self._instances(frame, colliders):
            if style not in nodes:
                vertices, faces, flat = mesh_of(style.mesh, self.placed.assets)
                sheet = is_sheet(style.mesh, self.placed.assets)
                nodes[style] = self.scene.add_batched_meshes_simple(
                    f"/world/bodies/{'glass ' * style.glass}{style.mesh} {layer[0]} {layer[1]}",
                    vertices,
                    faces,
                    **_NOTHING,
                    flat_shading=flat,
                    side="double" if sheet else "front",
                    lod="off",
                    opacity=_GLASS if style.glass else None,
                    # A sheet would lie in its own shadow, and those of the bodies on it would not show.
                    cast_shadow=not (style.glass or sheet),
                )

    def draw_layer(self, frame: int, layer: Layer, colliders: np.ndarray) -> None:
        instances = self._instances(frame, colliders)
        for style, node in self.layers[layer].items():
            for name, array in instances.get(style, _NOTHING).items():
                setattr(node, name, array)

    def draw_plane(self, frame: int, collider: int) -> None:
        grid, at = self.grids[collider], (frame, collider)
        grid.visible = bool(self.planes[at])
        if grid.visible:
            normal = plane_normals(self.placed, at)
            grid.wxyz = from_z_to(normal)
            grid.position = normal * (self._to_view(self.placed.position[at]) @ normal)
            *own, given = self.recording.color[frame, self.placed.body[at]].tolist()
            grid.plane_color = tuple(own) if given else _GROUND
            grid.plane_opacity = self._plane_opacity(*at)

    def draw_joints(self, frame: int) -> None:
        if self.lines.size:
            self.joints.points = self.lines[frame]

    def draw_soft_bodies(self, frame: int) -> None:
        for slot, node in self.soft_meshes.items():
            vertices, faces = surface(self.recording, frame, slot)
            node.visible = bool(len(faces))
            if node.visible:
                node.vertices, node.faces = self._to_view(vertices).astype("float32"), faces.astype("uint32")
                node.color = tuple(self.colors[frame, slot].tolist())

    def draw_labels(self, frame: int, slots: list[int]) -> None:
        points = anchors(self.placed, frame, slots, self.view.up)
        for slot in slots:
            label = self.labels[slot]
            label.visible = bool(slot in points and self.recording.generation[frame, slot] == 0)
            if label.visible:
                label.position = self._to_view(points[slot])


def viser_page(
    recording: Recording, placed: PlacedColliders, times: np.ndarray, colors: np.ndarray, labels: list[tuple[str, int]]
) -> str:
    """Returns viser's player with the whole recording inside, as one HTML document."""
    changed = redrawn(recording, placed, colors)
    with _silent_server() as server:
        viser_scene = _ViserScene(server, recording, placed, colors, labels)
        # All nodes exist from the start, so that playing never waits for a new one.
        for frame, layers in schedule(placed, changed):
            for layer, colliders in layers.items():
                viser_scene.add_meshes(frame, layer, colliders)
        serializer, now = server.get_scene_serializer(), 0.0
        for frame, layers in schedule(placed, changed):
            serializer.insert_sleep(float(times[frame] - now))
            now = times[frame]
            for layer, colliders in layers.items():
                viser_scene.draw_layer(frame, layer, colliders)
            viser_scene.draw_joints(frame)
            viser_scene.draw_soft_bodies(frame)
            for collider in viser_scene.grids:
                if changed[frame, collider]:
                    viser_scene.draw_plane(frame, collider)
            # A collider that has passed to another body changes the label of the one before, too.
            moved = set(placed.body[max(frame - 1, 0) : frame + 1, changed[frame]].ravel().tolist())
            viser_scene.draw_labels(frame, [slot for slot in viser_scene.labels if frame == 0 or slot in moved])
        # The last frame lasts as long as the one before it.
        serializer.insert_sleep(float(times[-1] - now + np.diff(times[-2:]).sum()))
        return serializer.as_html()
