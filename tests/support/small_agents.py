"""Every agent, with settings that make an iteration tiny."""

import surefoot as sf

OFF_POLICY = {
    "train_freq": 4,
    "batch_size": 16,
    "learning_starts": 16,
    "buffer_size": 100,
    "n_steps": 2,
}
SMALL = {
    "SAC": {**OFF_POLICY, "gradient_steps": 3, "policy_delay": 2},
    "Sunrise": {**OFF_POLICY, "n_members": 3},
    "XQC": {**OFF_POLICY, "gradient_steps": 3, "policy_delay": 2, "n_atoms": 11},
    "DQN": {**OFF_POLICY, "gradient_steps": 2, "target_update_interval": 32},
    "PPO": {"n_steps": 8, "batch_size": 16, "n_epochs": 2},
    "Distill": {"n_steps": 4, "batch_size": 8, "recurrent": "gru", "recurrent_size": 8},
    "SHAC": {"n_steps": 4, "batch_size": 32, "n_epochs": 2},
}
ON_ANY_ENGINE = ["PPO", "SAC", "Sunrise", "XQC"]


def needs(name, env):
    return {"teacher": small("PPO", env, ortho_init=False)} if name == "Distill" else {}


def small(name, env, *, seed=0, networks=None, device=None, **settings):
    cls = getattr(sf, name)
    config = cls.Config(**{"net_arch": (16,), "compile": False, **SMALL[name], **settings})
    return cls(env, config, seed=seed, networks=networks, device=device, **needs(name, env))
