"""`play`: a policy live in a browser."""

import contextlib
from collections.abc import Callable

from surefoot.agents.agent import AnyAgent
from surefoot.agents.staging import staged
from surefoot.core.errors import require
from surefoot.core.settings import read_setting
from surefoot.envs.env import PolicyFn


def play(
    agent_or_policy: AnyAgent | PolicyFn,
    env: object,
    *,
    host: str = "127.0.0.1",
    port: int = 8080,
    seed: int | None = 0,
    title: str | None = None,
    newer: Callable[[], AnyAgent | PolicyFn | None] | None = None,
) -> None:
    """Reset `env`, and serve a page that shows its first slot in real time, until Ctrl-C.

    Args:
        agent_or_policy: What acts, deterministically. A policy's `reset(mask)`, if it has one, is
            called as episodes begin.
        env: Any with a MuJoCo model. The page pushes, steers and resets it, or a copy of it if an
            agent trains in it.
        host: The address to listen on. By default only this machine can open the page.
        port: 0 takes any that is free.
        seed: Seeds the reset.
        title: Heads the page and its tab. By default, the env's name.
        newer: Called several times a second. It returns None, or a policy to go on with.
    """
    require("viser", "play")
    from surefoot.deploy.viewer.page import serve
    from surefoot.deploy.viewer.player import Player

    port = read_setting("port", port, int, at_least=0, at_most=65535)
    with staged(agent_or_policy, env) as stage, contextlib.suppress(KeyboardInterrupt):
        title = str(stage.name if title is None else title).encode(errors="replace").decode()
        player = Player(agent_or_policy, stage, seed)
        command = player.command
        try:
            serve(player, host, port, title, newer)
        finally:
            player.steer(command)  # else whatever uses the env next would have the page's
