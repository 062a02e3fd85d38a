"""A clip gives one motion however it was saved, and one that cannot be right is refused."""

from pathlib import Path

import numpy as np
import pytest
from legged import PAWS, quadruped, rocking

import surefoot as sf
from surefoot.robots import motion

JOINTS = [f"{paw}_{joint}" for paw in PAWS for joint in ("roll", "hip", "knee")]
QPOS = rocking()
CSV = np.hstack([QPOS[:, [0, 1, 2, 4, 5, 6, 3]], QPOS[:, 7:]])
TRUNK = ["root_pos_x", "root_pos_y", "root_pos_z", "root_rot_x", "root_rot_y", "root_rot_z"]
NAMES = [*TRUNK, "root_rot_w", *JOINTS]


def text(rows=CSV, header=(), separator=",", end="\n"):
    lines = [header] * bool(header) + [map(repr, row) for row in rows.tolist()]
    return "".join(separator.join(line) + end for line in lines)


def saved(content, name="clip.csv"):
    Path(name).write_bytes(content.encode())
    return name


def npz(qpos=QPOS, **changes):
    arrays = {"body_pos_w": qpos[:, None, :3], "body_quat_w": qpos[:, None, 3:7], "fps": [30]}
    np.savez("clip.npz", **arrays | {"joint_pos": qpos[:, 7:]} | changes)
    return "clip.npz"


NUMBERED = np.column_stack([np.arange(len(CSV)), CSV])
FORMS = {
    "plain": text(),
    "from a spreadsheet": "\ufeff" + text(header=NAMES, end="\r\n") + ",,,\r\n",
    "in German": text(separator=";").replace(".", ","),
    "tabs": text(separator="\t"),
    "from NumPy": "# made by hand\n" + text(header=["# x", *"yz", "qx", "qy", "qz", "qw", *JOINTS]),
    "spaces": text(separator="  "),
    "blank rows and last commas": "\n" + text(separator=", ", end=",\n\n"),
    "from pandas": text(NUMBERED, ["", *map(str, range(19))]),
    "backwards": text(CSV[:, ::-1], [f'"{name.upper()}"' for name in NAMES[::-1]]),
    "with a clock": text(NUMBERED, ["Time", *NAMES[:7], *(f"{x}_joint" for x in JOINTS)]),
    "with names of its own": text(header=[f"column {x}" for x in range(19)]),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_csv_file_gives_the_same_rows_in_any_form(form):
    assert np.array_equal(motion.read_motion(saved(FORMS[form]), 30, JOINTS).rows, QPOS)


def test_every_kind_of_source_gives_the_same_task():
    sources = [(QPOS, 30), (saved(text()), 30), (npz(), None)]
    first, *others = (sf.robots.Imitate(quadruped(), *source) for source in sources)
    assert len(first.clip.qpos) == 101
    assert all(other.deployment == first.deployment for other in others)


def changed(columns, factor=1.0, shift=0.0):
    qpos = QPOS.copy()
    qpos[:, columns] = qpos[:, columns] * factor + shift
    return qpos


REFUSED = {
    "Pass fps": lambda: (saved(text()), None),
    "30 frames a second, not 60": lambda: (npz(), 60),
    "has 11 joints.*robot has 12": lambda: (saved(text(CSV[:, :-1])), 30),
    "in degrees": lambda: (changed(slice(7, None), 180 / np.pi), 30),
    "other order: as xyzw": lambda: (saved(text(QPOS)), 30),
    "other order: as wxyz": lambda: (CSV, 30),
    "'FL_knee' at .*far outside": lambda: (changed(9, -1), 30),
    "in metres": lambda: (changed(slice(3), 100), 30),
    "no quaternion": lambda: (changed(slice(3, 7), 3), 30),
    "not finite": lambda: (changed(8, shift=np.nan), 30),
    "frame 61 is not 19 numbers|frame 1 is not": lambda: (saved(text()[:-150]), 30),
    "but not FL_roll": lambda: (saved(text(header=[*NAMES[:7], "tail", *JOINTS[1:]])), 30),
    "several frames": lambda: (saved(""), 30),
    "No such file": lambda: ("gone.csv", 30),
    "pickle": lambda: (npz(joint_pos=np.array([print] * 61)), None),
    "longest clip is 240 s": lambda: (QPOS, 0.1),
    "lasts only": lambda: (QPOS, 3000),
    "Give a clip": lambda: (None, None),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_clip_that_cannot_be_right_is_refused_with_the_cause(cause):
    with pytest.raises((sf.ConfigError, sf.TooLargeError), match=cause):
        sf.robots.Imitate(quadruped(), *REFUSED[cause]())


def lowest_paw(qpos):
    clip = sf.robots.Imitate(quadruped(), qpos, 30).clip
    return np.min([clip.parts[shin].bottoms.min(1) for shin in (3, 5, 7, 9)], 0)


def test_a_clip_that_floats_or_sinks_is_set_on_the_ground_and_a_jump_is_kept():
    standing, times = np.tile(QPOS[0], (61, 1)), np.arange(61) / 30
    drifting, jumping = standing.copy(), standing.copy()
    drifting[:, 2] += 0.05 * np.sin(3 * times)
    jumping[:, 2] += np.maximum(0, 0.2 - 9.81 / 2 * (times - 1) ** 2)
    level = lowest_paw(standing)
    np.testing.assert_allclose(lowest_paw(drifting), level, atol=0.002)
    assert 0.13 < (lowest_paw(jumping) - level).max() <= 0.2
