"""Walks an exported policy in plain MuJoCo, as a robot's own program would.

    surefoot export runs/go1
    python examples/deploy.py runs/go1/policy.onnx path/to/unitree_go1/scene.xml --forward 0.8

It needs only MuJoCo, NumPy and onnxruntime. `Controller` is the part that goes on the robot.
"""

import argparse
import json

import mujoco
import numpy as np
import onnxruntime


class Controller:
    """From sensor readings to the servos' targets, once every `control_period`."""

    def __init__(self, path: str) -> None:
        self.policy = onnxruntime.InferenceSession(path)
        self.about = json.loads(self.policy.get_modelmeta().custom_metadata_map["surefoot"])
        self.pose, self.frame = np.array(self.about["default_pose"]), self.about["trunk_frame"]
        self.eased, self.calm = np.zeros(3), self.about["gait"]["settling"]
        self.action, self.steps, self.phase = np.zeros(len(self.pose)), 0, 0
        # A recurrent policy also takes its memory, which starts at zero, and gives the next.
        inputs = [x for x in self.policy.get_inputs() if x.name == "memory"]
        self.memory = {x.name: np.zeros((1, x.shape[1]), np.float32) for x in inputs}

    def targets(
        self,
        command: np.ndarray,
        gyro: np.ndarray,
        gravity: np.ndarray,
        angles: np.ndarray,
        speeds: np.ndarray,
    ) -> np.ndarray:
        """`gyro` and the unit vector `gravity` are in the trunk body's own axes."""
        about, gait = self.about, self.about["gait"]
        self.eased += gait["easing"] * (command - self.eased)
        down = self.frame @ gravity
        urged = np.linalg.norm(command) > about["dead_band"] or np.hypot(*down[:2]) > gait["tilt"]
        self.calm = 0 if urged else self.calm + 1
        moving = self.calm < gait["settling"] or self.phase % (len(gait["clock"]) // 2) > 0
        if self.steps % about["action_repeat"] == 0:
            parts = {
                "command": command,
                "gait_command": self.eased,
                "clock": moving * np.array(gait["clock"][self.phase]),
                "spin": self.frame @ gyro,
                "down": down,
                "angles": angles - self.pose,
                "speeds": speeds,
                "last_action": self.action,
            }
            state = np.concatenate([parts[part["name"]] for part in about["observation"]])
            action, *memory = self.policy.run(None, {"state": np.float32([state]), **self.memory})
            self.action, self.memory = action[0], dict(zip(self.memory, memory, strict=True))
        stepping = np.append(1, self.eased) @ gait["targets"][self.phase]
        self.steps, self.phase = self.steps + 1, (self.phase + moving) % len(gait["clock"])
        open_loop = self.pose + gait["standing"] + moving * stepping
        return open_loop + about["action_scale"] * self.action


class Robot:
    """MuJoCo in place of the hardware: its own actuators are off, and the servos are below."""

    def __init__(self, scene: str, about: dict) -> None:
        spec = mujoco.MjSpec.from_file(scene)
        if not any(geom.type == mujoco.mjtGeom.mjGEOM_PLANE for geom in spec.geoms):
            spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1])
        if not spec.body(about["trunk"]).joints:  # as in a URDF
            spec.body(about["trunk"]).add_freejoint()
        self.model = model = spec.compile()
        self.data, self.count = mujoco.MjData(model), len(about["joints"])
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_ACTUATION.value
        self.substeps = round(about["control_period"] / model.opt.timestep)
        model.opt.timestep = about["control_period"] / self.substeps
        self.servos = {name: about[name] + about["held"][name] for name in about["held"]}
        joints = [model.joint(name).id for name in self.servos["joints"]]
        self.angles, self.speeds = model.jnt_qposadr[joints], model.jnt_dofadr[joints]
        self.trunk = self.data.joint(model.body(about["trunk"]).jntadr[0])
        self.data.qpos[self.angles] = self.servos["default_pose"]
        self.trunk.qpos[2] = about["height"]
        mujoco.mju_mat2Quat(self.trunk.qpos[3:], np.ravel(about["trunk_frame"]))

    def sense(self) -> tuple[np.ndarray, ...]:
        mujoco.mju_quat2Mat(axes := np.zeros(9), self.trunk.qpos[3:])
        angles, speeds = self.data.qpos[self.angles], self.data.qvel[self.speeds]
        return self.trunk.qvel[3:], -axes[6:], angles[: self.count], speeds[: self.count]

    def drive(self, targets: np.ndarray) -> None:
        data, servos = self.data, self.servos
        targets = np.append(targets, servos["default_pose"][self.count :])
        limit = np.array(servos["max_torque"])
        for _ in range(self.substeps):
            error, speed = targets - data.qpos[self.angles], data.qvel[self.speeds]
            torque = servos["kp"] * error - servos["kd"] * speed
            data.qfrc_applied[self.speeds] = torque.clip(-limit, limit)
            mujoco.mj_step(self.model, data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("policy", help="the ONNX file")
    parser.add_argument("scene", help="the robot's MJCF or URDF file")
    for name, default in [("forward", 0.8), ("sideways", 0.0), ("yaw", 0.0), ("seconds", 10.0)]:
        parser.add_argument(f"--{name}", type=float, default=default)
    args = parser.parse_args()
    controller = Controller(args.policy)
    robot = Robot(args.scene, controller.about)
    command = np.array([args.forward, args.sideways, args.yaw])
    while robot.data.time < args.seconds:
        robot.drive(controller.targets(command, *robot.sense()))
    x, y, z = robot.trunk.qpos[:3]
    print(f"After {robot.data.time:.1f} s: {x:.2f} m ahead, {y:.2f} m to the left, {z:.2f} m high")


if __name__ == "__main__":
    main()
