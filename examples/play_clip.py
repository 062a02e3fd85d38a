"""Plays an exported `Imitate` policy in plain MuJoCo, as a robot's own program would.

    surefoot export runs/kick
    python examples/play_clip.py runs/kick/policy.onnx path/to/unitree_g1/scene.xml --latency 0.01

It needs only MuJoCo, NumPy, onnxruntime and deploy.py. `Player` is the part that goes on the robot.
"""

import argparse
import json

import mujoco
import numpy as np
import onnxruntime
from deploy import Robot


def heading(axes: np.ndarray) -> float:
    return np.arctan2(axes[1, 0], axes[0, 0])


class Player:
    """From sensor readings to the servos' targets, once for each row of the clip."""

    def __init__(self, path: str) -> None:
        self.policy = onnxruntime.InferenceSession(path)
        self.about = json.loads(self.policy.get_modelmeta().custom_metadata_map["surefoot"])
        self.clip = {name: np.array(table) for name, table in self.about["clip"].items()}
        self.frame, self.action = self.about["trunk_frame"], np.zeros(len(self.clip["corrected"]))
        self.to_clip = np.eye(3)

    def targets(
        self, row: int, gyro: np.ndarray, imu: np.ndarray, angles: np.ndarray, speeds: np.ndarray
    ) -> np.ndarray:
        """`imu` has the trunk body's axes as its columns, in any world whose z is up."""
        clip, corrected, axes = self.clip, self.clip["corrected"], imu @ np.transpose(self.frame)
        if row == 0:  # the clip goes the way that the robot faces now
            yaw = heading(clip["axes"][0]) - heading(axes)
            self.to_clip[:2, :2] = [[np.cos(yaw), -np.sin(yaw)], [np.sin(yaw), np.cos(yaw)]]
        change = (self.to_clip @ axes).T @ clip["axes"][row]
        parts = {
            "spin": self.frame @ gyro,
            "down": -axes[2],
            "last_action": self.action,
            "clip_error": (angles - clip["angles"][row])[corrected],
            "corrected_speeds": speeds[corrected],
            "turn": (change - change.T)[[2, 0, 1], [1, 2, 0]] / 2,
            "cues": clip["cues"][row],
        }
        state = np.hstack([parts[part["name"]] for part in self.about["observation"]])
        self.action = self.policy.run(None, {"state": np.float32([state])})[0][0]
        targets = clip["targets"][row].copy()
        targets[corrected] += self.about["action_scale"] * self.action
        return targets


def play(policy: str, scene: str, latency: float = 0.0) -> list[float]:
    """The radians by which the trunk is turned from the clip's, at each step."""
    player = Player(policy)
    clip, about = player.clip, player.about | {"default_pose": player.clip["angles"][0].tolist()}
    robot, misses = Robot(scene, about, latency), []
    mujoco.mju_mat2Quat(robot.trunk.qpos[3:], np.ravel(clip["axes"][0] @ player.frame))
    robot.trunk.qpos[2] = clip["height"]
    for row in range(len(clip["targets"]) - 1):
        gyro, _, angles, speeds = robot.sense()
        mujoco.mju_quat2Mat(imu := np.zeros(9), robot.trunk.qpos[3:])
        robot.drive(player.targets(row, gyro, imu.reshape(3, 3), angles, speeds))
        alike = imu @ np.ravel(clip["axes"][row] @ player.frame)
        misses.append(np.arccos(np.clip((alike - 1) / 2, -1, 1)))
    return misses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("policy", help="the ONNX file")
    parser.add_argument("scene", help="the robot's MJCF or URDF file")
    parser.add_argument("--latency", type=float, default=0.0, help="of the targets, in seconds")
    misses = play(**vars(parser.parse_args()))
    print(f"Over {len(misses)} steps the trunk was at most {max(misses):.2f} rad from the clip's")


if __name__ == "__main__":
    main()
