"""Walks the exported Go1 on Unitree's URDF: `python -m benchmarks.transfer [--seeds ...]`.

The policy trains on Menagerie's model. `examples/deploy.py` then runs its export on the maker's
file in plain MuJoCo, with every action late, for 20 s episodes with a new command every 3 s. It is
also scored at that delay on its own model, in full physics and with all else randomized.
"""

import tempfile
from pathlib import Path

import mujoco
import numpy as np

import surefoot as sf
from benchmarks.published import file_of, parser_for, report, score, train
from examples.deploy import Controller, Robot

TASK = "surefoot/Go1"
TRAININGS = {20: {}, 40: {"latency": 0.04}}
"""The options of the training, by the milliseconds of delay at which it is scored."""
_EPISODE, _COMMAND, _STANDING_SHARE = 20.0, 3.0, 0.1


def walk(policy: Path, file: Path, latency: float, episodes: int) -> list[float]:
    """The velocity error, the yaw error and the share of falls, as a `Joystick` counts them."""
    random, errors, falls = np.random.default_rng(10_000), [], 0
    for _ in range(episodes):
        controller = Controller(str(policy))
        about, frame = controller.about, np.array(controller.frame)
        robot = Robot(str(file), about, latency)
        for step in range(round(_EPISODE / about["control_period"])):
            if step % round(_COMMAND / about["control_period"]) == 0:
                stands = random.uniform() < _STANDING_SHARE
                command = random.uniform(*about["command_range"]) * (not stands)
            robot.drive(controller.targets(command, *robot.sense()))
            mujoco.mju_quat2Mat(axes := np.zeros(9), robot.trunk.qpos[3:])
            velocity = frame @ (robot.trunk.qvel[:3] @ axes.reshape(3, 3))
            spin, down = (frame @ x for x in robot.sense()[:2])
            errors.append([np.linalg.norm(command[:2] - velocity[:2]), abs(command[2] - spin[2])])
            diverged = robot.data.warning[mujoco.mjtWarning.mjWARN_BADQACC].number
            if diverged or down[2] > -0.5 or robot.trunk.qpos[2] < 0.5 * about["height"]:
                falls += 1
                break
    return [*np.mean(errors, 0), falls / episodes]


def main() -> None:
    parser = parser_for(__doc__, "runs/transfer")
    parser.add_argument("--delays", type=int, nargs="+", choices=TRAININGS, default=[*TRAININGS])
    args = parser.parse_args()
    urdf = file_of("Go1", args.files)
    for delay in args.delays:
        latency, on_urdf, on_own = delay / 1000, {}, {}
        runs = {seed: args.out / f"Go1-{delay}ms-{seed}" for seed in args.seeds}
        for seed, run in runs.items():
            train(TASK, TRAININGS[delay], seed, run)
        for seed, run in runs.items() if args.episodes else ():
            with tempfile.TemporaryDirectory() as folder:
                policy = sf.export(sf.load(run), Path(folder, "policy.onnx"))
                on_urdf[seed] = walk(policy, urdf, latency, args.episodes)
            on_own[seed] = score(TASK, {"latency": (latency, latency)}, run, args.episodes)
        report(f"Unitree's URDF at {delay} ms", on_urdf)
        report(f"Its own model at {delay} ms", on_own)


if __name__ == "__main__":
    main()
