"""Every agent, with settings that make an iteration tiny."""

import surefoot as sf

SMALL = {
    "PPO": {"n_steps": 8, "batch_size": 16, "n_epochs": 2},
}
ON_ANY_ENGINE = ["PPO"]


def small(name, env, *, seed=0, networks=None, device=None, **settings):
    cls = getattr(sf, name)
    config = cls.Config(**{"net_arch": (16,), "compile": False, **SMALL[name], **settings})
    return cls(env, config, seed=seed, networks=networks, device=device)
