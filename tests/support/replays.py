"""Makes frames for the viewer, and reads back the replays that it saves."""

import base64
import io
import json
import re

import jax
import msgspec
import numpy as np
import zstandard

from jaxsleep._pipeline.frames import default_frame


def stacked(trees):
    return jax.tree.map(lambda *x: np.stack(x), *trees)


def frames_of(states):
    """Returns what `rollout` records, with no compilation of its own."""
    return stacked(map(default_frame, states))


class Player:
    """Unpacks a saved replay, and applies its messages as viser's player does."""

    def __init__(self, page):
        packed = base64.b64decode(re.search('__VISER_EMBED_DATA__="([^"]*)"', page)[1])
        data = io.BytesIO(zstandard.decompress(packed[8:]))
        recording = msgspec.msgpack.decode(data.read(int.from_bytes(data.read(8), "little")))
        self.messages, self.duration, self.buffers = recording["messages"], recording["durationSeconds"], []
        for length in recording["binaryBufferLengths"]:
            data.read(-data.tell() % 8)
            self.buffers.append(data.read(length))
        self.captions = json.loads(re.search(r"const counts = (.*);", page)[1])

    def nodes(self, kind, time=0):
        nodes = {}
        for message in (message for at, message in self.messages if at <= time + 1e-4 and "name" in message):
            new = {"made_by": message["type"], "visible": True, "position": (0, 0, 0), "wxyz": (1, 0, 0, 0)}
            nodes.setdefault(message["name"], new).update(message.get("props") or message.get("updates") or message)
        return {name: node for name, node in nodes.items() if node["made_by"] == kind and node["visible"]}

    def instances(self, time=0, mesh=""):
        """Returns a row for each instance that is drawn: position, scale, orientation and colour."""
        rows = [np.zeros((0, 13))]
        for name, node in self.nodes("BatchedMeshesMessage", time).items():
            stored = [node[f"batched_{field}"] for field in ("positions", "scales", "wxyzs", "colors")]
            columns = [np.frombuffer(self.buffers[x["__binary_index"]], x["dtype"]) for x in stored]
            if mesh in name:
                rows.append(np.hstack([column.reshape(len(columns[0]) // 3, -1) for column in columns]))
        rows = np.concatenate(rows)
        return rows[rows[:, 3] > 0]

    def colors(self, time=0, mesh=""):
        """Counts the instances of each colour, fewest first."""
        return sorted(np.unique(self.instances(time, mesh)[:, 10:], axis=0, return_counts=True)[1].tolist())
