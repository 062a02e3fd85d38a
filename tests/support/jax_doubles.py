"""Small JAX envs in Brax's style, which compile in a moment."""

import dataclasses
from importlib.util import find_spec

import lazy_loader

if find_spec("jax"):
    import jax
    import jax.numpy as jnp
    from jax.tree_util import register_dataclass
else:  # so that under `make newest` a module's other tests still run
    jax = jnp = lazy_loader.load("jax")
    register_dataclass = lambda cls: cls  # noqa: E731


@register_dataclass
@dataclasses.dataclass
class State:
    pipeline_state: dict
    obs: object
    reward: object
    done: object
    metrics: dict
    info: dict


class JaxCounter:
    """Observes (a random tag, its episode's length, the step). Some lengths end it sooner."""

    action_size = 2

    def __init__(self, lengths=(1000,), nested=False, nan_at=None):
        self.lengths, self.nested, self.nan_at, self.pay = lengths, nested, nan_at, 1.0
        self.traces = []

    def observe(self, x):
        return {"state": x, "deep": {"step": x[2].astype(int)}} if self.nested else x

    def reset(self, key):
        first, second = jax.random.split(key)
        x = jnp.array(
            [jax.random.uniform(first), jax.random.choice(second, jnp.array(self.lengths)), 0]
        )
        x = x * jnp.nan if self.nan_at == 0 else x
        return State({"x": x}, self.observe(x), 0, 0, {}, {"total": 0, "rng": jax.random.key(0)})

    def step(self, state, action):
        self.traces.append(None)
        x = state.pipeline_state["x"].at[2].add(1)
        if self.nan_at:
            x = jnp.where((x[2] == self.nan_at) & (x[0] < 0.4), jnp.nan, x)
        state.info["total"] += action[0]  # in place, as Brax's envs do
        state.metrics["action"] = action
        done = (x[2] == x[1]).astype(float)
        return dataclasses.replace(
            state, pipeline_state={"x": x}, obs=self.observe(x), reward=self.pay, done=done
        )


class Pendulum:
    """Smooth, nonlinear, and paid for resting at angle 1."""

    action_size = 1

    def reset(self, key):
        x = jax.random.uniform(key, (2,), minval=-0.5, maxval=0.5)
        return State({"x": x, "unread": jnp.zeros(())}, x, 0.0, 0.0, {}, {})

    def move(self, x, action):
        speed = 0.8 * x[1] + action[0] - 0.3 * jnp.sin(x[0])
        x = jnp.stack([x[0] + 0.3 * speed, speed])
        return x, -((x[0] - 1) ** 2) - 0.01 * action[0] ** 2

    def step(self, state, action):
        x, reward = self.move(state.pipeline_state["x"], action)
        unread = jnp.sqrt(0 * x[0])  # an infinite slope that must not reach any gradient
        return State({"x": x, "unread": unread}, x, reward, 0.0, {}, {})


class Root(Pendulum):
    def move(self, x, action):
        return x + action, jnp.sqrt(jnp.abs(action[0]))
