"""Simulators that others wrote, and the loop of recording, fitting, planning and acting on them."""

import warnings

import gymnasium
import mujoco
import numpy as np

import pyro_chaos as pc


class Pendulum:
    """Gymnasium's Pendulum-v1, which reports its state exactly. Its angle is from upright."""

    step, limit, duration, budget, first = 0.05, 2.0, 4.0, 5.0, 5.0
    mechanism, actuators, friction = pc.Mechanism.chain([1.0]), (pc.Torque(joint=0),), False
    goal, exact = np.array([[0.0, 1.0]]), True

    def __init__(self, rng):
        self._env = gymnasium.make("Pendulum-v1").unwrapped
        self.rng = rng

    def reset(self):
        self._env.reset(seed=0)
        self._env.state = np.array([np.pi, 0.0])

    def advance(self, u):
        self._env.step(np.asarray(u, np.float32))

    def sense(self):
        angle, rate = self._env.state
        sin, cos = np.sin(angle), np.cos(angle)
        return np.array([[-sin, cos]]), rate * np.array([[-cos, -sin]])

    def angles(self):
        return self._env.state[:1]


class _MuJoCo:
    """Joint encoders with noise, and no velocities. Hinges turn anticlockwise from hanging."""

    step, friction, exact = 0.02, True, False

    def __init__(self, rng):
        xml = f"""<mujoco><option timestep="0.002" integrator="RK4"/>
            <default><geom contype="0" conaffinity="0"/></default>
            <worldbody>{self.bodies}</worldbody>
            <actuator><motor joint="driven" ctrlrange="{-self.limit} {self.limit}"/></actuator>
            </mujoco>"""
        self._model = mujoco.MjModel.from_xml_string(xml)
        self._data, self.rng = mujoco.MjData(self._model), rng

    def reset(self):
        mujoco.mj_resetData(self._model, self._data)

    def advance(self, u):
        self._data.ctrl[:] = u
        mujoco.mj_step(self._model, self._data, round(self.step / self._model.opt.timestep))

    def sense(self):
        errors = self.noise * self.rng.standard_normal(self._model.nq)
        return self.points(self._data.qpos + errors), None


def _rod(length, angle):
    return length * np.array([np.sin(angle), -np.cos(angle)])


class Arm(_MuJoCo):
    """One link, whose motor can lift half of its weight."""

    step, limit, duration, noise = 0.05, 1.2, 3.5, 0.01
    mechanism, actuators = pc.Mechanism.chain([0.5]), (pc.Torque(joint=0),)
    goal = np.array([[0.0, 0.5]])
    bodies = """<body><joint name="driven" axis="0 -1 0" damping="0.005" frictionloss="0.01"/>
        <geom type="capsule" fromto="0 0 0 0 0 -0.5" size="0.015" mass="1"/></body>"""

    def points(self, q):
        return _rod(0.5, q[0])[None]

    def angles(self):
        return self._data.qpos - np.pi


class CartPole(_MuJoCo):
    limit, duration, budget, first, noise = 10.0, 3.0, 10.0, 4.0, np.array([0.002, 0.005])
    mechanism = pc.Mechanism(2, rods=[(0, 1, 0.6)], sliders=[(0, (0, 0), (1, 0))])
    actuators, goal = (pc.Force(body=0, direction=(1, 0)),), np.array([[0.0, 0.0], [0.0, 0.6]])
    bodies = """<body><joint name="driven" type="slide" axis="1 0 0" damping="0.1"
        frictionloss="0.3"/><geom type="box" size="0.1 0.05 0.05" mass="0.5"/>
        <body><joint axis="0 -1 0" damping="0.002" frictionloss="0.003"/>
        <geom type="capsule" fromto="0 0 0 0 0 -0.6" size="0.01" mass="0.5"/></body></body>"""

    def points(self, q):
        return np.array([q[0], 0.0]) + np.stack([np.zeros(2), _rod(0.6, q[1])])

    def angles(self):
        return self._data.qpos[1:] - np.pi


class Pendubot(_MuJoCo):
    limit, duration, budget, first, noise = 4.0, 4.0, 20.0, 8.0, 0.002
    mechanism, actuators = pc.Mechanism.chain([0.3, 0.4]), (pc.Torque(joint=0),)
    goal = np.array([[0.0, 0.3], [0.0, 0.7]])
    bodies = """<body><joint name="driven" axis="0 -1 0" damping="0.01" frictionloss="0.05"
        armature="0.003"/><geom type="capsule" fromto="0 0 0 0 0 -0.3" size="0.015" mass="0.6"/>
        <body pos="0 0 -0.3"><joint axis="0 -1 0" damping="0.003" frictionloss="0.01"/>
        <geom type="capsule" fromto="0 0 0 0 0 -0.4" size="0.015" mass="0.5"/></body></body>"""

    def points(self, q):
        return np.cumsum([_rod(0.3, q[0]), _rod(0.4, q[0] + q[1])], 0)

    def angles(self):
        return self._data.qpos.cumsum() - np.pi


def run(world, control, seconds):
    """From rest. It gives the frames, and whether each had every rod within 0.25 rad of upright."""
    world.reset()
    frames, upright = [], []
    for k in range(round(seconds / world.step)):
        position, velocity = world.sense()
        u = control(k * world.step, position, velocity)
        frames.append((position, k * world.step, velocity, u))
        upright.append((np.cos(world.angles()) > np.cos(0.25)).all())
        world.advance(u)
    return frames, np.array(upright)


def recordings(runs):
    position, time, velocity, u = ([np.array([f[k] for f in r]) for r in runs] for k in range(4))
    return pc.trajectories(position, time, None if runs[0][0][2] is None else velocity, input=u)


def pushed(world, seconds, share=0.5):
    """Frames under random inputs that are held for 0.2 s."""
    pushes = share * world.limit * world.rng.uniform(-1, 1, (int(seconds / 0.2) + 1, 1))
    return run(world, lambda time, *_: pushes[int(time / 0.2 + 1e-9)], seconds)[0]


def learn(world, runs):
    model = pc.CHNN(world.mechanism, friction=world.friction, actuators=list(world.actuators))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pc.fit(model, recordings(runs), progress=False)


def make_plan(world, posterior, **options):
    world.reset()
    position = world.sense()[0]
    start = pc.trajectories(position[None], [0.0], 0 * position[None])
    options = {"duration": world.duration, "step": world.step, "limits": world.limit} | options
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pc.plan(posterior, start, world.goal, **options)


def attempt(world, posterior, plan, seconds=None):
    """The frames, and whether it stood upright from 1 to 2 s after the plan's end."""
    tracker = None if world.exact else posterior.tracker()

    def control(time, position, velocity):
        if tracker is None:
            return plan.act(time, position, velocity)
        found = tracker.update(time, position)
        tracker.set_input(u := plan.act(time, found.position, found.velocity))
        return u

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        frames, upright = run(world, control, seconds or world.duration + 2)
    return frames, bool(upright[-round(1 / world.step) :].all())
