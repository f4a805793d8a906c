"""The sleeping crates, live in the browser, with a button for each edit. Needs the viewer extra."""

import argparse
import queue
import time

import jax
import numpy as np
import viser

import jaxsleep as js

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--port", type=int, default=8080, help="on 127.0.0.1; 0 picks a free one")
parser.add_argument("--tour", action="store_true", help="press every button, print what each does, and quit")
arguments = parser.parse_args()

CRATE = js.Box((0.5, 0.5, 0.5))
AWAKE, ASLEEP, STATIC = (255, 146, 20), (74, 134, 216), (163, 170, 182)

scene = js.Scene(dt=1 / 60, gravity=(0, -9.81, 0), capacity=js.Capacity(spare_bodies=12))
scene.add_body(js.Box((20, 0.5, 20)), (0, -0.5, 0), kind="static")
stacks = [scene.add_body(CRATE, [(x, 0.55 + 1.02 * i, 0) for i in range(3)], mass=1) for x in (-3, 0, 3)]
pillar = scene.add_body(js.Box((1, 2, 1)), (0, 2, -5), kind="static")
scene.add_body(CRATE, (0, 4.55, -5), mass=1)
asleep = js.advance(scene.build(), 120)
slots = np.arange(len(asleep.bodies.alive))

# viser listens on every interface unless it is told otherwise, and its share button would publish the page.
server = viser.ViserServer(host="127.0.0.1", port=arguments.port, label="Sleeping crates", verbose=False)
server.gui.configure_theme(show_share_button=False, show_logo=False)
server.gui.main_panel.dock_right()
server.scene.set_up_direction("+y")
camera = server.initial_camera
camera.position, camera.look_at, camera.fov = (8, 7.5, 12), (0.5, 2.8, -2), np.radians(45)
count, news = server.gui.add_markdown(""), server.gui.add_markdown("Orange is awake, and blue is asleep.")
wake = server.gui.add_checkbox("Wake", True, hint="Without it, the rider hangs where the pillar left it")


def resize_pillar(state: js.State) -> js.State:
    tall = js.get_body(state, pillar).size[1] > 1
    return js.set_body(state, pillar, shape=js.Box((1, 0.5 if tall else 2, 1)), wake=wake.value)


def move_pillar(state: js.State) -> js.State:
    home = js.get_body(state, pillar).position[0] == 0
    return js.set_body(state, pillar, position=(6 if home else 0, 2, -5), wake=wake.value)


def spawn_crate(state: js.State, awake: bool) -> js.State:
    free = np.count_nonzero(~np.asarray(state.bodies.alive))
    # Each crate gets a spot of its own above the stacks, so that parked ones do not overlap.
    spot = (3 * (free % 3) - 2.8, 5 + 1.1 * (-free // 3 % 4), 0.2)
    return js.spawn(state, CRATE, spot, mass=1, awake=awake)[0] if free else state


FOLDERS = {
    "Pillar": {
        "Resize": resize_pillar,
        "Move": move_pillar,
        "Remove": lambda state: js.remove(state, pillar, wake=wake.value),
    },
    "Crates": {
        "Spawn awake": lambda state: spawn_crate(state, awake=True),
        "Spawn parked": lambda state: spawn_crate(state, awake=False),
        "Impulse": lambda state: js.apply_impulse(state, stacks[0][2], (0, 2, 4)),
        "Force for one step": lambda state: js.apply_force(state, stacks[2][0], (0, 0, 500)),
    },
    "World": {
        "Wake up all": lambda state: js.wake_up(state, state.bodies.alive),
        "Put all to sleep": lambda state: js.put_to_sleep(state, state.bodies.alive),
        "Reverse gravity": lambda state: state.replace(gravity=-state.gravity),
        "Reset": lambda state: asleep,
    },
}
EDITS = {label: edit for edits in FOLDERS.values() for label, edit in edits.items()}

# Clicks arrive on viser's threads, and wait here for the loop that owns the state.
presses: queue.SimpleQueue[str] = queue.SimpleQueue()
for folder, edits in FOLDERS.items():
    with server.gui.add_folder(folder):
        for label in edits:
            server.gui.add_button(label).on_click(lambda event: presses.put(event.target.label))
boxes = [server.scene.add_box(f"/bodies/{slot}", visible=False) for slot in slots]


def press(state: js.State, label: str) -> js.State:
    news.content = f"{label} ..."  # the first use of an edit compiles it
    try:
        state = EDITS[label](state)
        news.content = f"{label}: {np.count_nonzero(state.bodies.awake)} awake at once."
    except js.InvalidHandle:
        news.content = f"{label}: the pillar is gone. Reset brings it back."
    return state


def draw(state: js.State) -> None:
    bodies = jax.device_get(js.get_body(state, np.where(state.bodies.alive, slots, -1)))
    crates = bodies.alive & (bodies.island >= 0)
    with server.atomic():
        for slot, box in enumerate(boxes):
            box.visible = bool(bodies.alive[slot])
            if box.visible:
                box.position, box.wxyz = bodies.position[slot], bodies.orientation[slot]
                # A crate is drawn a little small, so that those of a stack can be told apart.
                box.dimensions = tuple(((1.96 if crates[slot] else 2) * bodies.size[slot]).tolist())
                box.color = AWAKE if bodies.awake[slot] else ASLEEP if crates[slot] else STATIC
        count.content = f"**{bodies.awake.sum()} of {crates.sum()} crates awake**"


def tick(state: js.State, steps: int) -> js.State:
    while not presses.empty():
        state = press(state, presses.get())
    state = js.advance(state, steps)
    draw(state)
    return state


def tour() -> None:
    """Presses each button on the sleeping crates, and then tries the pillar's without waking."""
    later = asleep
    for waking, labels in (True, EDITS), (False, FOLDERS["Pillar"]):
        wake.value = waking
        for label in labels:
            presses.put(label)
            # These two undo what the button before them did.
            later = tick(later if label in ("Put all to sleep", "Reset") else asleep, 10)
            js.check(later)
            print(f"wake={waking}  {news.content} {np.count_nonzero(later.bodies.awake)} after ten steps.")
    press(later, "Move")
    print(news.content)


def play() -> None:
    print(f"Open http://127.0.0.1:{server.get_port()} in a browser. Ctrl-C quits.", flush=True)
    state = asleep
    while True:
        due = time.monotonic() + float(state.dt)
        state = tick(state, 1)
        time.sleep(max(due - time.monotonic(), 0))


try:
    tour() if arguments.tour else play()
except KeyboardInterrupt:
    pass
finally:
    server.stop()
