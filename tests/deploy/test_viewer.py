"""The viewer's parts, with no browser. `test_page.py` opens the page."""

import sys

import mujoco
import numpy as np
import pytest
import torch
import trimesh
from helpers import zeros
from puck import ODD_TERM, Puck
from rail import rail
from small_agents import small

import surefoot as sf
from surefoot.deploy.viewer.page import Pacer
from surefoot.deploy.viewer.player import Player
from surefoot.deploy.viewer.scene import Scene
from surefoot.deploy.viewer.server import running_server

SHAPES = """
<asset>
  <mesh name="unused" vertex="0 0 0  1 0 0  0 1 0  0 0 1"/>
  <mesh name="wedge" vertex="0 0 0  .3 0 0  0 .2 0  0 0 .4"/>
  <hfield name="flat" nrow="2" ncol="2" size="1 1 1 1"/>
  <hfield name="hill" nrow="2" ncol="3" size=".4 .2 .3 .1" elevation="0 1 0 0 .2 .7"/>
</asset>
<worldbody>
  <geom type="hfield" hfield="hill" pos="0 1 0"/>
  <geom type="plane" size=".2 .3 1" pos="0 2 0" euler="0 30 0"/>
  <body pos="0 0 1" euler="20 30 40">
    <joint type="slide"/>
    <geom type="mesh" mesh="wedge" pos="0 3 0"/> <geom size=".2" pos="0 4 0"/>
    <geom type="box" size=".1 .2 .3" pos="0 5 0"/> <geom type="capsule" size=".1 .3" pos="0 6 0"/>
    <geom type="cylinder" size=".1 .3" pos="0 7 0"/>
    <geom type="ellipsoid" size=".1 .2 .3" pos="0 8 0"/> <geom size=".1" group="3" pos="0 9 0"/>
  </body>
</worldbody>
"""


def player_of(source, **options):
    env = sf.make(source, **options)
    return Player(lambda obs: zeros(env), env, 0)


def run(player, steps):
    for _ in range(steps):
        player.step()


@pytest.fixture(scope="module")
def server():
    with running_server("localhost", 0) as server:
        yield server


def test_a_push_and_the_velocity_are_in_the_frame_that_the_robot_faces():
    player = player_of(Puck(yaw=90), randomize=True)
    player.push(1.5, 0)
    run(player, 2)
    assert player.env.observe()[0, :3].tolist() == pytest.approx([0, 1.5, 0], abs=1e-6)
    assert [*player.velocity(), player.last_push] == pytest.approx([1.5, 0, 0, 1.5], abs=1e-6)


def test_a_push_moves_a_jointed_robot_as_a_whole_and_only_as_it_can_move():
    player = player_of("HalfCheetah-v5", engine="serial")
    before = player.data.qvel.copy()
    player.push(2, 1)
    assert player.env.mujoco()[1].qvel - before == pytest.approx([2] + 8 * [0], abs=1e-9)
    assert (
        player.last_push == pytest.approx(2)
        and player.can_travel()
        and player.command_range is None
    )
    run(player, 2)
    assert player.rewards.names == ["total", "reward_forward", "reward_ctrl"]
    assert not player_of("InvertedPendulum-v5").can_travel()


def test_a_push_does_not_move_a_joint_that_damping_locks():
    joint = '<joint name="base" type="slide" axis="1 0 0" damping="1e11"/>'
    base = f'<body>{joint}<geom size="0.1"/></body>'
    player = player_of(rail('<motor joint="base"/>', bodies=base))
    player.push(1, 0)
    assert player.last_push < 1e-5


def test_commands_reach_the_task_and_its_reward_terms_are_kept_for_ten_seconds():
    player = player_of(Puck(command=(0.5, 0, 0)))
    assert player.command == (0.5, 0, 0)
    player.steer((1.5, -0.25, 0))
    run(player, 550)
    assert player.velocity() == pytest.approx([1.5, -0.25, 0])
    assert player.rewards.names == ["total", "reward/speed", f"reward/{ODD_TERM}"]
    times, *terms = player.rewards.columns()
    assert [times[0], times[-1], player.seconds] == pytest.approx([1.1, 11, 11])
    assert [term[-1] for term in terms] == pytest.approx([2.5, 1.5, 1])
    player.steer(None)
    assert player.env.call("command") == [None]


@pytest.mark.parametrize("engine", ["native", pytest.param("jax", marks=pytest.mark.slow)])
def test_the_command_that_a_task_drew_is_known_on_each_engine(engine):
    class Drawing(Puck):
        def reset(self, sim):
            return sf.Start(sim.qpos, memory={"command": sim.random.uniform(0, 1, (3,))})

        def control(self, sim, memory, action):
            return sf.Control(action)

        def observe(self, sim, memory):
            return memory["command"]

    player = player_of(Drawing(), engine=engine)
    assert player.command_in_force() == pytest.approx(player.env.observe()[0].tolist())
    assert player_of(Puck()).command_in_force() is None


def test_a_force_that_the_task_keeps_up_does_not_hide_a_spectators_push():
    player = player_of(Puck(command=(0.5, 0, 0)))
    run(player, 1)
    assert player.task_push == pytest.approx(5)
    player.push(0, 1)
    run(player, 2)
    assert player.task_push is None and player.last_push == pytest.approx(1)


def test_every_episode_begins_in_view_of_a_camera_that_does_not_follow(server):
    player = player_of(Puck(command=(2, 0, 0), steps=50))
    scene = Scene(server, player)
    run(player, 49)
    scene.draw(follow=True)
    assert scene._world.position[0] < -1.5
    run(player, 1)
    scene.draw(follow=False)
    assert scene._world.position == pytest.approx([0, 0, -0.3])


def test_playing_in_the_training_env_leaves_it_as_it_was_and_a_misfit_is_refused():
    def interrupt():
        raise KeyboardInterrupt

    env = sf.make(Puck(), 2, seed=0)
    agent = small("PPO", env).learn(16)
    time = env.mujoco()[1].time
    sf.play(agent, env, port=0, newer=interrupt)
    assert env.call("command") == [None, None] and env.mujoco()[1].time == time > 0
    sf.play(agent, other := sf.make(Puck()), port=0, newer=interrupt)
    assert other.call("command") == [None]
    with pytest.raises(sf.ConfigError, match="action_repeat"):
        sf.play(agent, sf.make(Puck(), action_repeat=2), port=0, newer=interrupt)


def test_a_policy_with_a_memory_is_reset_as_each_episode_begins():
    class Counting:
        seen, count = [], None

        def __call__(self, obs):
            self.count += 1
            self.seen.append(self.count.item())
            return torch.zeros(1, 1)

        def reset(self, mask):
            assert mask.tolist() == [True]
            self.count = torch.zeros(1)

    player = Player(Counting(), sf.make(Puck(steps=3)), 0)
    run(player, 4)
    assert player.last_episode == (3, pytest.approx(0.06), "truncated")
    player.reset()
    run(player, 1)
    player.set_policy(Counting())
    run(player, 1)
    assert Counting.seen == [1, 2, 3, 1, 1, 1] and player.seconds == pytest.approx(0.04)


def test_the_pace_is_real_time_and_a_hold_up_is_not_made_up_for():
    pace, now = Pacer(), 0.0
    for _ in range(100):
        now += 0.005
        now += pace.wait(now, 0.02)
    assert now == pytest.approx(2.005) and pace.real_time_factor == pytest.approx(1)
    assert [pace.wait(now + 60, 0.02) > 1e-9 for _ in range(8)] == 6 * [False] + 2 * [True]
    assert not any(pace.wait(100 + 0.08 * step, 0.02) for step in range(50))
    assert pace.real_time_factor == pytest.approx(0.25)


def test_every_kind_of_geom_is_drawn_where_mujoco_has_it(server):
    player = player_of(rail(more=SHAPES))
    player.push(0.1, 0)
    run(player, 10)
    scene, model, data = Scene(server, player), player.model, player.data
    scene.draw(follow=True)
    assert scene._world.position == pytest.approx(-data.body("cart").xpos)
    listed = scene._geoms[: len(scene._nodes)]
    nodes = {x.objid: scene._nodes[i] for i, x in enumerate(listed) if x.objtype == 5}
    assert sorted(nodes) == np.flatnonzero(model.geom_group < 3).tolist()
    for geom, (_, frame, meshes) in nodes.items():
        turn = trimesh.transformations.quaternion_matrix(frame.wxyz)[:3, :3]
        for mesh in meshes:
            drawn = trimesh.Trimesh(
                mesh.vertices * mesh.scale @ turn.T + frame.position, mesh.faces
            )
            for middle, outward in zip(drawn.triangles_center, drawn.face_normals, strict=True):
                hit = np.zeros(1, np.int32)
                start = middle + 0.02 * outward
                gap = mujoco.mj_ray(model, data, start, -outward, None, True, -1, hit)
                assert (hit[0], gap) == (geom, pytest.approx(0.02, abs=0.003))


def test_without_viser_or_mujoco_the_error_names_the_cure(monkeypatch):
    with pytest.raises(sf.ConfigError, match=r"CartPole-v1 has no MuJoCo model.*surefoot video"):
        sf.play(lambda obs: 0, sf.make("CartPole-v1"))
    monkeypatch.setitem(sys.modules, "viser", None)
    with pytest.raises(sf.DependencyError, match=r'pip install "surefoot\[play\]"'):
        sf.play(lambda obs: 0, sf.make(Puck()))
