"""Walks an exported policy in plain MuJoCo, as a robot's own program would.

    surefoot export runs/go1
    python examples/deploy.py runs/go1/policy.onnx path/to/go1.urdf --forward 0.8 --latency 0.02

It needs only MuJoCo, NumPy and onnxruntime. `Controller` is the part that goes on the robot.
"""

import argparse
import collections
import json
from pathlib import Path

import mujoco
import numpy as np
import onnxruntime


class Gait:
    """The stepping motion that the policy corrects."""

    def __init__(self, about: dict) -> None:
        self.gait, self.dead_band = about["gait"], about["dead_band"]
        self.eased, self.calm, self.row = np.zeros(3), self.gait["settling"], 0

    def step(self, command: np.ndarray, down: np.ndarray) -> tuple[dict, np.ndarray]:
        """What the policy observes of the gait, and what the gait adds to the targets."""
        gait, row, rows = self.gait, self.row, len(self.gait["clock"])
        self.eased += gait["easing"] * (command - self.eased)
        urged = np.linalg.norm(command) > self.dead_band or np.hypot(*down[:2]) > gait["tilt"]
        self.calm = 0 if urged else self.calm + 1
        moving = self.calm < gait["settling"] or row % (rows // 2) > 0
        self.row = (row + moving) % rows
        parts = {"gait_command": self.eased, "clock": moving * np.array(gait["clock"][row])}
        return parts, gait["standing"] + moving * (np.append(1, self.eased) @ gait["targets"][row])


class Controller:
    """From sensor readings to the servos' targets, once every `control_period`."""

    def __init__(self, path: str) -> None:
        self.policy = onnxruntime.InferenceSession(path)
        self.about = json.loads(self.policy.get_modelmeta().custom_metadata_map["surefoot"])
        self.pose, self.frame = np.array(self.about["default_pose"]), self.about["trunk_frame"]
        self.gait = Gait(self.about) if self.about.get("gait") else None
        self.action, self.steps = np.zeros(len(self.pose)), 0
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
        **own_terms: np.ndarray,
    ) -> np.ndarray:
        """`gyro` and the unit vector `gravity` are in the trunk body's own axes."""
        about, down = self.about, self.frame @ gravity
        parts, offsets = self.gait.step(command, down) if self.gait else ({}, about["standing"])
        if self.steps % about["action_repeat"] == 0:
            parts |= {
                "command": command,
                "spin": self.frame @ gyro,
                "down": down,
                "angles": angles - self.pose,
                "speeds": speeds,
                "last_action": self.action,
                **own_terms,
            }
            state = np.hstack([parts[part["name"]] for part in about["observation"]])
            action, *memory = self.policy.run(None, {"state": np.float32([state]), **self.memory})
            self.action, self.memory = action[0], dict(zip(self.memory, memory, strict=True))
        self.steps += 1
        rest = angles if about.get("relative") else self.pose
        lead = np.array(about.get("max_lead", np.inf))
        targets = rest + offsets + about["action_scale"] * self.action
        return targets.clip(angles - lead, angles + lead)


def load(scene: str) -> mujoco.MjSpec:
    """A model file with a floor, and with the least that MuJoCo needs to take a maker's URDF."""
    spec, path = mujoco.MjSpec.from_file(scene), Path(scene).resolve()
    if path.suffix == ".urdf":
        compiler = spec.compiler
        compiler.fusestatic, compiler.inertiafromgeom, compiler.balanceinertia = False, False, True
        compiler.boundmass, compiler.boundinertia, spec.strippath = 1e-6, 1e-9, False
        spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
        for body in spec.bodies:  # whose inertia may be a placeholder with a moment of 0 or less
            inertia = np.nan_to_num(body.fullinertia)[[[0, 3, 4], [3, 1, 5], [4, 5, 2]],]
            body.fullinertia[:3] += max(0, 1e-9 - np.linalg.eigvalsh(inertia).min())
        for geom in spec.geoms:  # links may overlap at rest, so they collide only with the floor
            geom.conaffinity = 0
        for mesh in spec.meshes:  # such as package://go1/meshes/hip.stl
            parts = Path(mesh.file).parts
            places = [x.joinpath(*parts[i:]) for i in range(len(parts)) for x in path.parents]
            mesh.file = str(next(filter(Path.is_file, places), mesh.file))
    if not any(geom.type == mujoco.mjtGeom.mjGEOM_PLANE for geom in spec.geoms):
        spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1])
    return spec


class Robot:
    """MuJoCo in place of the hardware: its own actuators are off, and the servos are below."""

    def __init__(self, scene: str, about: dict, latency: float = 0.0) -> None:
        servos = {name: about[name] + about["held"][name] for name in about["held"]}
        names, spec = servos.pop("joints"), load(scene)
        self.servos = {name: np.array(x, float) for name, x in servos.items()}  # null is NaN
        root = spec.body(about["trunk"])
        while not root.joints and root.parent.name != "world":
            assert root.quat[0] == 1, "The trunk must have the axes of the link above it."
            root = root.parent
        if not root.joints:  # as in a URDF
            root.add_freejoint()
        for name, armature in zip(names, servos["armature"], strict=True):
            spec.joint(name).armature = spec.joint(name).armature or armature
        self.model = model = spec.compile()
        self.data, self.count = mujoco.MjData(model), len(about["joints"])
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_ACTUATION.value
        self.substeps = round(about["control_period"] / model.opt.timestep)
        model.opt.timestep = about["control_period"] / self.substeps

        joints = [model.joint(name).id for name in names]
        self.angles, self.speeds = model.jnt_qposadr[joints], model.jnt_dofadr[joints]
        # The joints' own damping is part of `kd`, and the servos give the rest.
        self.servos["kd"] = (self.servos["kd"] - model.dof_damping[self.speeds]).clip(0)
        self.trunk = self.data.joint(model.body(root.name).jntadr[0])
        self.data.qpos[self.angles] = pose = self.servos["default_pose"]
        self.trunk.qpos[2] = about["height"]
        mujoco.mju_mat2Quat(self.trunk.qpos[3:], np.ravel(about["trunk_frame"]))
        self.on_the_way = collections.deque([pose] * round(latency / model.opt.timestep))

    def sense(self) -> tuple[np.ndarray, ...]:
        mujoco.mju_quat2Mat(axes := np.zeros(9), self.trunk.qpos[3:])
        angles, speeds = self.data.qpos[self.angles], self.data.qvel[self.speeds]
        return self.trunk.qvel[3:], -axes[6:], angles[: self.count], speeds[: self.count]

    def drive(self, targets: np.ndarray) -> None:
        data, servos = self.data, self.servos
        targets = np.append(targets, servos["default_pose"][self.count :])
        for _ in range(self.substeps):
            self.on_the_way.append(targets)
            error = self.on_the_way.popleft() - data.qpos[self.angles]
            speed = data.qvel[self.speeds]
            torque = servos["kp"] * error - servos["kd"] * speed
            torque[speed * np.sign(torque) > servos["max_speed"]] = 0
            data.qfrc_applied[self.speeds] = torque.clip(servos["min_torque"], servos["max_torque"])
            mujoco.mj_step(self.model, data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("policy", help="the ONNX file")
    parser.add_argument("scene", help="the robot's MJCF or URDF file")
    for name, default in [("forward", 0.8), ("sideways", 0.0), ("yaw", 0.0), ("seconds", 10.0)]:
        parser.add_argument(f"--{name}", type=float, default=default)
    parser.add_argument("--latency", type=float, default=0.0, help="of the targets, in seconds")
    args = parser.parse_args()
    controller = Controller(args.policy)
    robot = Robot(args.scene, controller.about, args.latency)
    command = np.array([args.forward, args.sideways, args.yaw])
    while robot.data.time < args.seconds:
        robot.drive(controller.targets(command, *robot.sense()))
    x, y, z = robot.trunk.qpos[:3]
    print(f"After {robot.data.time:.1f} s: {x:.2f} m ahead, {y:.2f} m to the left, {z:.2f} m high")


if __name__ == "__main__":
    main()
