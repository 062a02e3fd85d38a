"""`native` gives what Gymnasium's own v5 envs and plain MuJoCo give, or refuses."""

import ctypes
from pathlib import Path

import gymnasium as gym
import mujoco
import pytest
import torch
from gymnasium.envs.mujoco import MujocoEnv
from helpers import assert_same
from rail import held, rail

import surefoot as sf
from surefoot.engines.mujoco import Untimed, clock_pointer

MOVING = {
    "forward_reward_weight": 2.0,
    "ctrl_cost_weight": 0.3,
    "reset_noise_scale": 0.05,
    "exclude_current_positions_from_observation": False,
    "frame_skip": 3,
}
BODY = {
    f"include_{x}_in_observation": False for x in ("cinert", "cvel", "qfrc_actuator", "cfrc_ext")
}
OPTIONS = {
    "HalfCheetah-v5": MOVING,
    "Swimmer-v5": MOVING,
    "Hopper-v5": {
        **MOVING,
        "healthy_reward": 2,
        "healthy_state_range": (-4, 4),
        "healthy_angle_range": (-1, 1),
    },
    "Walker2d-v5": {**MOVING, "terminate_when_unhealthy": False, "healthy_z_range": (1.2, 2)},
    "Ant-v5": {
        **MOVING,
        "main_body": "aux_1",
        "contact_force_range": (-3, 5),
        "contact_cost_weight": 0.01,
        "healthy_z_range": (0.45, 0.9),
        "include_cfrc_ext_in_observation": False,
    },
    "Humanoid-v5": {**MOVING, **BODY, "contact_cost_range": (0.001, 0.01), "healthy_reward": 1.0},
    "HumanoidStandup-v5": {
        **BODY,
        "uph_cost_weight": 3,
        "impact_cost_weight": 1e-5,
        "impact_cost_range": (0, 1),
    },
    "InvertedPendulum-v5": {"reset_noise_scale": 0.1, "frame_skip": 1},
    "InvertedDoublePendulum-v5": {"healthy_reward": 3.0, "reset_noise_scale": 0.2},
    "Reacher-v5": {"reward_dist_weight": 2.0, "reward_control_weight": 0.5},
    "Pusher-v5": {"reward_near_weight": 1.5, "reward_dist_weight": 2.0, "xml_file": "pusher.xml"},
}


def rollout(task, engine, steps=70, **options):
    with sf.make(task, 3, engine=engine, seed=3, max_episode_steps=30, **options) as env:
        return env.rollout(steps), env.observation_space, env.action_space


@pytest.mark.slow
@pytest.mark.parametrize("task", OPTIONS)
@pytest.mark.parametrize("changed", [False, True])
def test_native_equals_serial_over_resets(task, changed):
    options = {"env_kwargs": OPTIONS[task], "action_repeat": 2} if changed else {}
    native, *native_spaces = rollout(task, "native", **options)
    serial, *serial_spaces = rollout(task, "serial", **options)
    assert native_spaces == serial_spaces
    assert native.done.sum() >= 6
    assert_same(native, serial)


def test_the_thread_count_changes_nothing():
    assert_same(*(rollout("Ant-v5", "native", 20, workers=n)[0] for n in (1, 3)))


def test_auto_follows_its_rule():
    assert sf.make("Hopper-v5").engine == "native"
    assert sf.make("Hopper-v5", workers=1, env_kwargs={"frame_skip": 2}).engine == "native"
    assert sf.make("Hopper-v5", env_kwargs={"width": 64}).engine == "serial"
    assert sf.make("CartPole-v1").engine == "serial"
    with pytest.raises(sf.ConfigError, match="option 'width'"):
        sf.make("Hopper-v5", engine="native", env_kwargs={"width": 64})


@pytest.mark.parametrize("task", ["Hopper-v5", "Ant-v5", "Humanoid-v5", "Reacher-v5"])
def test_a_loaded_state_goes_on_exactly(task):
    env, other = (sf.make(task, 3, seed=seed, max_episode_steps=25) for seed in (0, 1))
    env.rollout(18)
    state = env.state_dict()
    expected = env.rollout(30)
    other.load_state_dict(state)
    assert_same(other.rollout(30), expected)


def test_options_are_attributes_as_in_gymnasium():
    def run(engine):
        env = sf.make("HalfCheetah-v5", 2, engine=engine, seed=0)
        env.set_attr("_ctrl_cost_weight", 0.0)
        return env.rollout(3)

    assert_same(run("native"), run("serial"))
    assert not run("native").info["reward_ctrl"].any()


@pytest.mark.parametrize("engine", ["native", "serial"])
def test_mujocos_own_reset_counts_as_divergence(engine):
    env = sf.make("HalfCheetah-v5", 2, engine=engine, seed=0)
    before = env.reset()
    # MuJoCo resets itself, and the state then looks finite.
    env._root._on_mujoco(1, lambda slot: slot.kick(1e12))
    with pytest.warns(sf.SurefootWarning, match="diverged"):
        step = env.step(torch.zeros(2, 6))
    assert step.info["diverged"].tolist() == step.truncated.tolist() == [False, True]
    assert_same(step.final_obs[1], before[1])
    assert not env.rollout(5).info["diverged"].any()


def test_mujocos_profiling_clock_is_put_back():
    clock = clock_pointer()
    sf.make("Hopper-v5").rollout(2)
    assert ctypes.cast(clock, ctypes.c_void_p).value
    with Untimed():
        assert clock.value is None


def test_a_model_that_sleeps_is_refused_and_auto_takes_serial_where_it_can():
    sleep = '<flag sleep="enable"/>'
    with pytest.raises(sf.ConfigError, match="Take sleep and ipc out"):
        sf.make(rail(flags=sleep), engine="native")
    spec = mujoco.MjSpec.from_file(gym.make("Reacher-v5").unwrapped.fullpath)
    spec.option.enableflags |= int(mujoco.mjtEnableBit.mjENBL_SLEEP)
    spec.option.integrator = mujoco.mjtIntegrator.mjINT_EULER
    Path("sleepy.xml").write_text(spec.to_xml())
    options = {"env_kwargs": {"xml_file": "./sleepy.xml"}}
    assert sf.make("Reacher-v5", **options).engine == "serial"
    with pytest.raises(sf.ConfigError, match=r"sleep.*engine='serial'"):
        sf.make("Reacher-v5", engine="native", **options)


def test_a_python_callback_is_refused_whenever_it_is_installed():
    env = sf.make(rail(), engine="native")
    env.reset()
    mujoco.set_mjcb_passive(lambda model, data: None)
    try:
        cure = r"mjcb_passive is installed.*set_mjcb_passive\(None\)"
        with pytest.raises(sf.SimulatorError, match=f"A step.*{cure}"):
            held(env, 1.0, 1)
        with pytest.raises(sf.SimulatorError, match=f"A reset.*{cure}"):
            env.reset()
        with pytest.raises(sf.ConfigError, match=cure):
            sf.make(rail(), engine="native")
    finally:
        mujoco.set_mjcb_passive(None)
    assert held(env, 1.0, 1)[0, 0, 1] == 0.01


def test_a_plugin_with_state_keeps_it_for_each_slot_and_episode():
    task = rail(
        '<plugin plugin="mujoco.pid" instance="pid" joint="x" actdim="2"/>',
        more="""<extension><plugin plugin="mujoco.pid"><instance name="pid">
            <config key="kp" value="40"/><config key="ki" value="30"/><config key="kd" value="4"/>
            <config key="slewmax" value="5"/></instance></plugin></extension>""",
        max_episode_steps=10,
    )
    goals, model = [[0.5], [-1.0], [2.0]], task.model.compile()
    expected = []
    for goal in goals:
        data = mujoco.MjData(model)
        data.qpos, data.ctrl = 1, goal
        mujoco.mj_step(model, data, 10)
        expected.append(data.qpos[0])
    env, other = (sf.make(task, 3, engine="native", workers=1) for _ in range(2))
    ends = env.rollout(14, lambda obs: goals).final_obs[9, :, 0]
    other.load_state_dict(env.state_dict())
    assert_same(ends, torch.tensor(expected).float())
    assert_same(other.rollout(6, lambda obs: goals).final_obs[-1, :, 0], ends)


def test_the_pass_after_a_step_uses_the_drawn_model():
    task = rail(observe=lambda self, sim, memory: sim.cacc[:, 1, 5:])
    env = sf.make(task, engine="native", randomize={"opt.gravity": sf.Scale(2, 2)})
    assert env.reset().item() == held(env, 0.0, 1).item() == pytest.approx(19.62)


def crowded():
    boxes = [
        f'<body pos="{x} 1 0.11"><freejoint/><geom type="box" size="0.1 0.1 0.1"/></body>'
        for x in range(12)
    ]
    return rail(
        bodies="".join(boxes) + '<geom type="plane" size="0 0 1"/>',
        more='<size memory="40K"/>',
        reset=lambda self, sim: sf.Start(sim.qpos),
    )


class Crowded(MujocoEnv):
    def __init__(self):
        Path("crowded.xml").write_text(crowded().model.to_xml())
        super().__init__("./crowded.xml", 1, gym.spaces.Box(-99, 99, (1 + 12 * 7,)))

    def reset_model(self):
        return self.data.qpos.copy()

    def step(self, action):
        self.do_simulation(action, 1)
        return self.data.qpos.copy(), 0.0, False, False, {}


@pytest.mark.parametrize(
    "source",
    [crowded, lambda: Crowded, lambda: gym.vector.SyncVectorEnv([Crowded])],
    ids=["native", "serial", "vector"],
)
def test_a_step_that_mujoco_had_no_room_for_counts_as_diverged(source):
    with pytest.warns(sf.SurefootWarning, match="diverged"):
        rollout = sf.make(source()).rollout(40)
    assert rollout.info["diverged"].any()
    assert rollout.final_obs[..., 3 : 12 * 7 : 7].min() > 0.095  # no box sinks
