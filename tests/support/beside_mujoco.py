"""Loads one model into both engines, and steps them side by side."""

from typing import Any, NamedTuple

import mujoco
import numpy as np
import pytest

import jaxsleep as js
from support.programs import ROOT

GO1 = ROOT.parent / "shared" / "data" / "go1"
needs_go1 = pytest.mark.skipif(not GO1.exists(), reason="the Go1 is not in ../shared/data")


class Twins(NamedTuple):
    state: js.State
    model: js.Model
    m: Any

    @classmethod
    def of(cls, text, **keywords):
        scene = js.load_model(text, **keywords)
        return cls(scene.build(), scene.models[0], mujoco.MjModel.from_xml_string(text))

    def posed(self, qpos=None, qvel=0, control=0, activation=0):
        """Returns our state and MuJoCo's data with these values, after `mj_forward`."""
        m, model, data = self.m, self.model, mujoco.MjData(self.m)
        data.qpos, data.qvel, data.ctrl, data.act = m.qpos0 if qpos is None else qpos, qvel, control, activation
        mujoco.mj_forward(m, data)
        state = js.set_control(js.set_coordinates(self.state, model, data.qpos, data.qvel), model, data.ctrl)
        return js.set_actuators(state, model, activation=np.r_[data.act, 0][m.actuator_actadr]), data

    def at_random(self, seed, spread=0.5):
        m, random = self.m, np.random.default_rng(seed)
        mujoco.mj_integratePos(m, qpos := m.qpos0.copy(), random.uniform(-1, 1, m.nv), spread)
        return self.posed(qpos, random.normal(size=m.nv), random.uniform(-1, 1, m.nu), random.uniform(0, 1, m.na))

    def run(self, state, data, seconds):
        """Advances both, and returns our state."""
        steps = round(seconds / self.m.opt.timestep)
        mujoco.mj_step(self.m, data, steps)
        js.check(state := js.advance(state, steps))
        return state

    def of_body(self, name, state, data):
        """Returns our `qpos` and MuJoCo's, for the joints of a body's tree."""
        own = self.m.body_rootid[self.m.jnt_bodyid] == self.m.body(name).rootid
        mask = np.repeat(own, np.diff([*self.m.jnt_qposadr, self.m.nq]))
        return np.asarray(js.get_coordinates(state, self.model)[0])[mask], data.qpos[mask]
