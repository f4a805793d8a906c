"""Adds the caption above a replay, which says how many bodies are awake and what the colours mean."""

import html
import json

import numpy as np

from jaxsleep._base.status import Status
from jaxsleep._viewer.colors import count_awake, legend
from jaxsleep._viewer.recording import Recording

_STYLE = """
#caption { position: fixed; z-index: 2; top: 12px; left: 50%; transform: translateX(-50%); pointer-events: none;
  display: flex; flex-wrap: wrap; justify-content: center; gap: 0 16px; width: max-content; max-width: 80%;
  padding: 6px 16px; border-radius: 17px; background: #ffffffe6; box-shadow: 0 1px 4px #0003; color: #3d4451;
  font: 14px/22px system-ui, sans-serif; font-variant-numeric: tabular-nums; }
#caption i { display: inline-block; width: 10px; height: 10px; margin-right: 6px; border-radius: 3px; }
"""

# A viser recording holds no panels, and its labels move with the camera. So the count follows the player's slider.
_SCRIPT = """
const count = document.getElementById("count");
new MutationObserver(() => {
  const now = Number(document.querySelector("[role=slider]")?.getAttribute("aria-valuenow") ?? 0);
  count.textContent = counts.findLast(([time]) => time <= now)[1];
}).observe(document.body, { subtree: true, attributeFilter: ["aria-valuenow"] });
"""


def _count_text(awake: int, bodies: int, status: int) -> str:
    return " · ".join([f"{awake:,} of {bodies:,} awake", *(f"fault: {bit.name}" for bit in Status if status & bit)])


def with_caption(page: str, recording: Recording, times: np.ndarray, tint: str) -> str:
    """Inserts the caption into the HTML of a replay.

    Nothing that a user wrote enters the markup: viser draws names as glyphs on its canvas.
    """
    facts = np.stack([*count_awake(recording), recording.status], -1)
    news = np.flatnonzero(np.r_[True, np.diff(facts, axis=0).any(-1)])
    counts = [(float(times[frame]), _count_text(*facts[frame].tolist())) for frame in news]
    entries = [
        "<span>" + (f'<i style="background: {color}"></i>' if color else "") + html.escape(text) + "</span>"
        for text, color in legend(recording, tint)
    ]
    caption = (
        f'<style>{_STYLE}</style><div id="caption"><b id="count">{counts[0][1]}</b>{"".join(entries)}</div>'
        f'<script type="module">const counts = {json.dumps(counts)};{_SCRIPT}</script>'
    )
    before, end, after = page.replace("<title>Viser</title>", "<title>jaxsleep replay</title>", 1).rpartition("</body>")
    return before + caption + end + after
