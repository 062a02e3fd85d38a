"""`record_video`: a policy at work, streamed to an MP4 or a GIF."""

import contextlib
import itertools
import math
import os
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch

from surefoot.agents.agent import AnyAgent
from surefoot.agents.evaluation import as_policy
from surefoot.agents.staging import staged
from surefoot.core.errors import ConfigError, SurefootError, require
from surefoot.core.files import as_path, replacing
from surefoot.core.settings import read_setting, whole_number
from surefoot.envs.env import Env, PolicyFn

_LONGEST_EPISODE, _WIDEST = 100_000, 4096
_MOST_FPS = {".mp4": 1000, ".gif": 50}
"""Browsers slow down a GIF that is any faster."""


@torch.no_grad()
def record_video(
    agent_or_policy: AnyAgent | PolicyFn | None,
    env: object,
    path: str | os.PathLike[str],
    *,
    episodes: int = 1,
    max_steps: int | None = None,
    seed: int | None = 0,
    slot: int = 0,
    fps: int = 30,
    width: int | None = None,
) -> Path:
    """Reset `env` and film one slot, in real time. Memory stays flat, however long the film.

    Args:
        agent_or_policy: What acts, deterministically. With None, actions are random.
        env: A Gymnasium env that can draw itself, or any with a MuJoCo model. If an agent trains in
            it, a copy is filmed. In place of an `Env`, anything that `make` takes will do.
        path: Ends in `.mp4` or `.gif`.
        episodes: How many to film.
        max_steps: Stop after this many steps at the latest.
        seed: Seeds the reset.
        slot: The slot to film.
        fps: The most frames a second. Steps beyond that are not drawn.
        width: Scale the picture to this many pixels.
    """
    path = as_path(path)
    if (kind := path.suffix.lower()) not in _MOST_FPS:
        raise ConfigError(f"{path} names no video format. End it in .mp4 or .gif.")
    require("imageio_ffmpeg", "video")
    episodes = whole_number("episodes", episodes, 1)
    limit = whole_number(
        "max_steps", episodes * _LONGEST_EPISODE if max_steps is None else max_steps, 1
    )
    fps = min(whole_number("fps", fps, 1), _MOST_FPS[kind])
    width = read_setting("width", width, int | None, at_least=2, at_most=_WIDEST)

    def frames(env: Env, stride: int) -> Iterator[np.ndarray]:
        policy = None if agent_or_policy is None else as_policy(agent_or_policy, env, True)[0]
        env.reset(seed=seed)
        left = episodes
        yield env.render(slot)
        for count in range(1, limit + 1):
            left -= int(env.rollout(1, policy).done[0, slot])
            if not left:
                return
            if count % stride == 0:
                yield env.render(slot)

    with staged(agent_or_policy, env) as stage:
        rate = 1 / stage.dt if stage.dt else fps
        stride = max(math.ceil(rate / fps - 1e-6), 1)
        _encode(frames(stage, stride), rate / stride, width, path)
    return path


def _encode(frames: Iterator[np.ndarray], rate: float, width: int | None, path: Path) -> None:
    first = next(frames)  # before any file is made, in case nothing can be drawn

    def as_bytes(frame: np.ndarray) -> bytes:
        if frame.shape != (*first.shape[:2], 3):
            raise ConfigError(f"render() must give [height, width, 3], at one size: {frame.shape}.")
        return frame.tobytes()

    pictures = map(as_bytes, itertools.chain([first], frames))
    source = f"-f rawvideo -pix_fmt rgb24 -s {first.shape[1]}x{first.shape[0]} -r {rate} -i -"
    even = (width or first.shape[1]) // 2 * 2
    encode = [*source.split(), "-vf", f"scale={even}:-2", "-c:v", "libx264"]
    with replacing(path) as out, tempfile.TemporaryDirectory() as scratch:
        if path.suffix.lower() == ".mp4":
            _run_ffmpeg([*encode, "-pix_fmt", "yuv420p", "-f", "mp4", out.absolute()], pictures)
        else:  # a GIF's one palette needs all the frames, so they wait on disk
            film = Path(scratch, "film.mp4")
            _run_ffmpeg([*encode, "-qp", "0", film], pictures)
            to_gif(film, out)


def to_gif(film: Path, out: Path) -> Path:
    source = film.absolute()
    with tempfile.TemporaryDirectory() as scratch:
        palette, dither = Path(scratch, "palette.png"), ["-lavfi", "paletteuse=dither=none"]
        _run_ffmpeg(["-i", source, "-vf", "palettegen=max_colors=64", palette])
        _run_ffmpeg(["-i", source, "-i", palette, *dither, "-f", "gif", out.absolute()])
    return out


def _run_ffmpeg(arguments: list[str | Path], pictures: Iterable[bytes] = ()) -> None:
    program = require("imageio_ffmpeg", "video").get_ffmpeg_exe()
    command = [program, "-y", "-loglevel", "error", *map(str, arguments)]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=log)
        assert process.stdin is not None
        try:
            for picture in pictures:
                try:
                    process.stdin.write(picture)
                except OSError:  # EPIPE, or on Windows EINVAL: it has failed, and its log says why
                    break
        finally:
            with contextlib.suppress(OSError):
                process.stdin.close()
            process.wait()
        if process.returncode:
            log.seek(0)
            reason = " ".join(log.read(400).decode(errors="replace").split())
            raise SurefootError(f"ffmpeg could not write the video: {reason}")
