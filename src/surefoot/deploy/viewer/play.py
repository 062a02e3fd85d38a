"""`play`: a policy live in a browser."""

import contextlib
from collections.abc import Callable

from surefoot.agents.agent import AnyAgent
from surefoot.core.errors import ConfigError, require
from surefoot.core.settings import whole_number
from surefoot.envs.env import Env, PolicyFn


def play(
    agent_or_policy: AnyAgent | PolicyFn,
    env: Env,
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
        env: Any with a MuJoCo model. The page pushes, steers and resets it, so make one for this.
        host: The address to listen on. By default only this machine can open the page.
        port: 0 takes any that is free.
        seed: Seeds the reset.
        title: Heads the page. By default, the env's name.
        newer: Called several times a second. It returns None, or a policy to go on with.
    """
    require("viser", "play")
    from surefoot.deploy.viewer.page import serve
    from surefoot.deploy.viewer.player import Player

    if (port := whole_number("port", port, 0)) > 65535:
        raise ConfigError(f"port must be at most 65535, not {port}.")
    player = Player(agent_or_policy, env, seed)
    with contextlib.suppress(KeyboardInterrupt):
        serve(player, host, port, env.name if title is None else title, newer)
