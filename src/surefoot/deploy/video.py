"""`record_video`: a policy at work, streamed to an MP4 or a GIF."""

import contextlib
import itertools
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from surefoot.agents.agent import AnyAgent
from surefoot.agents.evaluation import as_policy
from surefoot.bridge import host
from surefoot.core.errors import ConfigError, SurefootError, require
from surefoot.core.files import as_path, replacing
from surefoot.core.settings import whole_number
from surefoot.envs import restarts
from surefoot.envs.env import Env, PolicyFn

_LONGEST_EPISODE = 100_000


@torch.no_grad()
def record_video(
    agent_or_policy: AnyAgent | PolicyFn | None,
    env: Env,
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
        env: A Gymnasium env that can draw itself, or any with a MuJoCo model.
        path: Ends in `.mp4` or `.gif`.
        episodes: How many to film.
        max_steps: Stop after this many steps at the latest.
        seed: Seeds the reset.
        slot: The slot to film.
        fps: The most frames a second. Steps beyond that are not drawn.
        width: Scale the picture to this many pixels.
    """
    path = as_path(path)
    if path.suffix.lower() not in (".mp4", ".gif"):
        raise ConfigError(f"{path} names no video format. End it in .mp4 or .gif.")
    ffmpeg = require("imageio_ffmpeg", "video")
    episodes, fps = whole_number("episodes", episodes, 1), whole_number("fps", fps, 1)
    limit = whole_number(
        "max_steps", episodes * _LONGEST_EPISODE if max_steps is None else max_steps, 1
    )
    scale = "2*trunc(iw/2)" if width is None else whole_number("width", width, 2) // 2 * 2
    rate = 1 / env.dt if env.dt else fps
    stride = int(np.ceil(rate / fps - 1e-6))
    policy = None if agent_or_policy is None else as_policy(agent_or_policy, env, True)[0]
    env.reset(seed=seed)
    forget = restarts.reset_of(policy)
    restarts.tell(forget, torch.ones(env.num_envs, dtype=torch.bool, device=env.device))
    first = env.render(slot)  # before any file is made, in case nothing can be drawn

    def advance() -> torch.Tensor:
        if policy is None:
            return env.rollout(1).done[0]
        done = env.step(policy(env.observe())).done
        restarts.tell(forget, done)
        return done

    def frames() -> Iterator[np.ndarray]:
        left = episodes
        for count in range(1, limit + 1):
            left -= int(host.to_host(advance())[slot])
            if not left:
                return
            if count % stride == 0:
                yield env.render(slot)

    size = f"{first.shape[1]}x{first.shape[0]}"
    source = f"-f rawvideo -pix_fmt rgb24 -s {size} -r {rate / stride} -i -".split()
    encode = [*source, "-vf", f"scale={scale}:-2", "-c:v", "libx264"]
    pictures, program = itertools.chain([first], frames()), ffmpeg.get_ffmpeg_exe()
    with replacing(path) as out, tempfile.TemporaryDirectory() as scratch:
        if path.suffix.lower() == ".mp4":
            _run_ffmpeg(
                program, [*encode, "-pix_fmt", "yuv420p", "-f", "mp4", out.absolute()], pictures
            )
        else:  # a GIF's one palette needs all the frames, so they wait on disk
            film = Path(scratch, "film.mp4")
            _run_ffmpeg(program, [*encode, "-qp", "0", film], pictures)
            to_gif(film, out)
    return path


def to_gif(film: Path, out: Path) -> Path:
    program, source = require("imageio_ffmpeg", "video").get_ffmpeg_exe(), film.absolute()
    with tempfile.TemporaryDirectory() as scratch:
        palette, dither = Path(scratch, "palette.png"), ["-lavfi", "paletteuse=dither=none"]
        _run_ffmpeg(program, ["-i", source, "-vf", "palettegen=max_colors=64", palette])
        _run_ffmpeg(program, ["-i", source, "-i", palette, *dither, "-f", "gif", out.absolute()])
    return out


def _run_ffmpeg(
    program: str, arguments: list[str | Path], frames: Iterator[np.ndarray] | None = None
) -> None:
    command = [program, "-y", "-loglevel", "error", *map(str, arguments)]
    with tempfile.TemporaryFile() as log:
        with (
            contextlib.suppress(BrokenPipeError),  # it has failed, and its log says why
            subprocess.Popen(command, stdin=subprocess.PIPE, stderr=log) as process,
        ):
            assert process.stdin is not None
            for frame in frames or ():
                process.stdin.write(frame.tobytes())
        if process.wait():
            log.seek(0)
            reason = " ".join(log.read(400).decode(errors="replace").split())
            raise SurefootError(f"ffmpeg could not write the video: {reason}")
