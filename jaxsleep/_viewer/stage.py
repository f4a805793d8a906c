"""Plays a recording into a viser scene, and keeps what viser would have sent to a browser."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxsleep._geometry.kinds import Geometry
from jaxsleep._state import Kind
from jaxsleep._viewer.extra import require
from jaxsleep._viewer.framing import CAMERA, FIELD_OF_VIEW, in_the_way, opening_view, plane_normals
from jaxsleep._viewer.holds import changes, rewrites
from jaxsleep._viewer.meshes import MESHES, half_extents, parts
from jaxsleep._viewer.recording import Recording, drawable
from jaxsleep._viewer.rotations import from_z_to, rotate, unit

_SUN = (-0.5, -0.65, 1.0)
_GROUND = (238, 240, 244)
# A batched mesh needs an instance, so an empty one gets a single instance without size.
_NOTHING = {
    "batched_positions": np.zeros((1, 3), "float32"),
    "batched_wxyzs": np.array([[1, 0, 0, 0]], "float32"),
    "batched_scales": np.zeros((1, 3), "float32"),
    "batched_colors": np.zeros((1, 3), "uint8"),
}


@contextlib.contextmanager
def _silent_server() -> Iterator[Any]:
    """viser records only through a running server. This one is on a free loopback port, and only for the block."""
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
    """viser takes the colours of instances as linear light, and not as sRGB."""
    return np.round(255 * (colors / 255) ** 2.2).astype("uint8")


class _Style(NamedTuple):
    mesh: str
    glass: bool


class _Stage:
    """The nodes of the scene. viser records an assignment to one only if it changes the value."""

    def __init__(self, server: Any, recording: Recording, colors: np.ndarray, labels: list[tuple[str, int]]) -> None:
        self.scene, self.recording, self.colors = server.scene, recording, colors
        self.visible = drawable(recording)
        self.view = opening_view(recording, self.visible)
        self.glass = in_the_way(recording, self.visible, self.view)
        self.scene.add_frame("/world", show_axes=False, wxyz=from_z_to(self.view.up) * (1, -1, -1, -1))
        # viser's own light shines from its "up", and its player puts that light back at every rewind. So instead of
        # adding another, we call the sun's direction up, and give the camera the true one.
        self.scene.set_up_direction(_SUN)
        camera = server.initial_camera
        camera.position, camera.look_at, camera.up, camera.fov = CAMERA, (0, 0, 0), (0, 0, 1), FIELD_OF_VIEW

        # Nodes are named by slot, because viser gives meaning to a slash in a node's name.
        planes = np.flatnonzero((self.visible & (recording.shape_kind == Geometry.PLANE)).any(0))
        self.grids = {slot: self._add_grid(slot) for slot in planes.tolist()}
        self.labels = {
            slot: self.scene.add_label(f"/world/names/{slot}", name, anchor="bottom-center") for name, slot in labels
        }
        self.layers: dict[int, dict[_Style, Any]] = {}

    def _add_grid(self, slot: int) -> Any:
        metres = 10 ** np.round(np.log10(0.3 / self.view.scale))
        return self.scene.add_grid(
            f"/world/planes/{slot}",
            infinite_grid=True,
            fade_from="origin",
            fade_distance=16,
            cell_size=metres * self.view.scale,
            cell_color=(205, 210, 220),
            cell_thickness=0.7,
            section_size=10 * metres * self.view.scale,
            section_color=(175, 182, 196),
            plane_color=_GROUND,
            plane_opacity=0 if self.glass[slot] else 0.7,
            shadow_opacity=0.25,
        )

    def _placed(self, positions: np.ndarray) -> np.ndarray:
        # The bound keeps a body that has flown off within float32.
        return np.clip((positions - self.view.centre) * self.view.scale, -1e9, 1e9)

    def _instances(self, frame: int, bodies: np.ndarray) -> dict[_Style, dict[str, np.ndarray]]:
        """For each style that these bodies use, the arrays of its instances."""
        at = frame, np.flatnonzero(bodies & self.visible[frame])
        position, orientation = self._placed(self.recording.position[at]), unit(self.recording.orientation[at])
        axis = rotate(orientation, np.array([0.0, 0, 1]))
        colors, glass = self.colors[at], self.glass[at[1]] & (self.recording.kind[at] != Kind.DYNAMIC)
        found: dict[_Style, list[list[np.ndarray]]] = {}
        for part in parts(self.recording.shape_kind[at], self.recording.size[at] * self.view.scale):
            for is_glass in False, True:
                if (chosen := part.chosen & (glass == is_glass)).any():
                    lifted = position + np.reshape(part.lift, (-1, 1)) * axis
                    columns = lifted, orientation, part.scale, _linear(part.shade * colors)
                    found.setdefault(_Style(part.mesh, is_glass), []).append([column[chosen] for column in columns])
        return {
            style: {
                name: np.concatenate(column).astype(blank.dtype)
                for (name, blank), column in zip(_NOTHING.items(), zip(*rows, strict=True), strict=True)
            }
            for style, rows in found.items()
        }

    def add_meshes(self, frame: int, layer: int, bodies: np.ndarray) -> None:
        nodes = self.layers.setdefault(layer, {})
        for style in self._instances(frame, bodies):
            if style not in nodes:
                vertices, faces, flat = MESHES[style.mesh]
                nodes[style] = self.scene.add_batched_meshes_simple(
                    f"/world/bodies/{'glass ' * style.glass}{style.mesh} {layer}",
                    vertices,
                    faces,
                    **_NOTHING,
                    flat_shading=flat,
                    lod="off",
                    opacity=0.25 if style.glass else None,
                    cast_shadow=not style.glass,
                )

    def draw_layer(self, frame: int, layer: int, bodies: np.ndarray) -> None:
        instances = self._instances(frame, bodies)
        for style, node in self.layers[layer].items():
            for name, array in instances.get(style, _NOTHING).items():
                setattr(node, name, array)

    def draw_plane(self, frame: int, slot: int) -> None:
        grid, at = self.grids[slot], (frame, slot)
        grid.visible = bool(self.visible[at] and self.recording.shape_kind[at] == Geometry.PLANE)
        if grid.visible:
            normal = plane_normals(self.recording, *at)
            grid.wxyz = from_z_to(normal)
            grid.position = normal * (self._placed(self.recording.position[at]) @ normal)
            *own, given = self.recording.color[at].tolist()
            grid.plane_color = tuple(own) if given else _GROUND

    def draw_label(self, frame: int, slot: int) -> None:
        label, at = self.labels[slot], (frame, slot)
        label.visible = bool(self.visible[at] and self.recording.generation[at] == 0)
        if label.visible:
            extents = half_extents(self.recording.shape_kind[at][None], self.recording.size[at][None])[0]
            height = np.abs(rotate(unit(self.recording.orientation[at]), np.diag(extents)) @ self.view.up).sum()
            label.position = self._placed(self.recording.position[at] + 1.1 * height * self.view.up)


def viser_page(recording: Recording, times: np.ndarray, colors: np.ndarray, labels: list[tuple[str, int]]) -> str:
    """viser's player with the whole recording inside, as one HTML document."""
    looks = ("position", "orientation", "alive", "kind", "shape_kind", "size", "generation")
    changed = changes(colors, *(recording[name] for name in looks))
    with _silent_server() as server:
        stage = _Stage(server, recording, colors, labels)
        # All nodes exist from the start, so that playing never waits for a new one.
        for frame, layers in rewrites(changed):
            for layer, bodies in layers.items():
                stage.add_meshes(frame, layer, bodies)
        serializer, now = server.get_scene_serializer(), 0.0
        for frame, layers in rewrites(changed):
            serializer.insert_sleep(float(times[frame] - now))
            now = times[frame]
            for layer, bodies in layers.items():
                stage.draw_layer(frame, layer, bodies)
            for nodes, draw in (stage.grids, stage.draw_plane), (stage.labels, stage.draw_label):
                for slot in nodes:
                    if changed[frame, slot]:
                        draw(frame, slot)
        # The last frame lasts as long as the one before it.
        serializer.insert_sleep(float(times[-1] - now + np.diff(times[-2:]).sum()))
        return serializer.as_html()
