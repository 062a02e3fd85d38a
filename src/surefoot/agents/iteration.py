"""One iteration of learning: what goes on around an algorithm's `iterate` and its rollouts."""

import dataclasses
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from surefoot.agents import choices
from surefoot.agents.config import has_schedule
from surefoot.agents.learner import Learner
from surefoot.agents.metrics import AXES, Metrics
from surefoot.agents.state import threads_for
from surefoot.core.errors import ConfigError, warn_once
from surefoot.core.records import Rollout
from surefoot.envs.env import PolicyFn
from surefoot.envs.restarts import reset_of
from surefoot.nn import Adam, across_ranks, modes

_MOST_SKIPS = 50
"""So many updates in a row may be left out for gradients that are not finite."""


def run_iteration(agent: Learner) -> Metrics:
    """Call `iterate` with the agent's random stream, its threads and training mode."""
    state, env = agent._training_state, agent.env
    state.begin_iteration()
    if agent.config.schedule_steps is None and has_schedule(agent.config):
        # For an agent that has learnt without a schedule, this fall is a further one.
        end = agent.steps or state.goal
        vars(agent)["config"] = dataclasses.replace(agent.config, schedule_steps=end)
    config = agent.config
    state.iteration_start, started_at = agent.steps, time.perf_counter()
    inventory = state.take_inventory(agent)
    writes = None if state.has_learnt else inventory.parameter_writes()
    work = inventory.multiplications * getattr(config, "batch_size", agent.num_envs)
    with state.stream, modes.plain_torch():
        state.compiler.prepare(config, agent.steps)
        if networks := inventory.with_statistics:
            agent._observation_sample.begin_iteration(networks)
        inventory.set_training(True)
        try:
            with threads_for(work), state.settings.watching(config):
                diagnostics = agent.iterate()
        finally:
            inventory.set_training(False)
        if networks:
            with threads_for(work):
                agent._observation_sample.teach(networks, inventory.modules)

    method = f"{type(agent).__name__}.iterate"
    if agent.steps == state.iteration_start:
        raise ConfigError(f"{method} took no steps: call self.collect.")
    if not isinstance(diagnostics, Mapping):
        raise ConfigError(f"{method} must return a dict of metrics, not {diagnostics!r}.")
    if not state.has_learnt:
        state.has_learnt = bool(diagnostics) or writes != inventory.parameter_writes()
        if state.has_learnt:
            choices.check_read(agent)
    skips = sum(x.skipped for x in inventory.modules if isinstance(x, Adam))
    logged = state.statistics.add_diagnostics({**diagnostics, "skipped_updates": skips})
    if skipped := logged["skipped_updates"]:
        check_optimizers(agent)
        warn_once(
            state,
            "An update was left out because its gradient was not finite (see the metric "
            "skipped_updates). If that goes on, lower the learning rate or reward_scale.",
        )
    state.statistics.seconds += time.perf_counter() - started_at
    counters = {"skipped_updates": skipped, **env.check()}
    counters["compile_seconds"] = state.compiler.seconds
    if taken := sorted(diagnostics.keys() & {*AXES, *counters}):
        raise ConfigError(f"{method} returns {taken[0]!r}, which Surefoot counts. Rename yours.")
    return state.statistics.end_iteration(agent.steps, counters)


def check_optimizers(agent: Learner, at_end: bool = False) -> None:
    """Stop once an optimiser leaves out every update. At the end, it must have made one."""
    state = agent._training_state
    for adam in (x for x in state.inventory.modules if isinstance(x, Adam)):
        if at_end and adam not in state.stalls:
            continue
        steps, skipped = int(adam.steps), int(adam.skipped)
        if state.stalls.get(adam, (None, 0))[0] != steps:
            state.stalls[adam] = steps, skipped
        if skipped - state.stalls[adam][1] >= _MOST_SKIPS or (at_end and skipped and not steps):
            raise ConfigError(
                f"{type(agent).__name__} is not learning: each of its last updates was left out, "
                "since the gradient was not finite. Lower the learning rate or reward_scale, and "
                "see that observations and your own networks give finite numbers."
            )


def share_left(agent: Learner) -> float:
    """How much of its first value a linear schedule has left."""
    state, end = agent._training_state, agent.config.schedule_steps or 0
    now = state.iteration_start
    if now < end:
        # Off-policy agents ask after they have collected, but a lone iteration must learn too.
        return max(0.0, 1 - agent.steps / end) if now or agent.steps < end else 1.0
    start, end = vars(agent).get("_further_fall", (0, 0))
    if not start <= now < end:
        if state.goal <= now:  # no call of `learn` has given it an end yet
            return 1.0
        start, end = agent._further_fall = [now, state.goal]
    return max(0.5, 1 - start / end) * (end - now) / (end - start)


def roll_out(agent: Learner, steps: int, policy: PolicyFn | None) -> Rollout:
    """The env runs under the user's defaults of PyTorch's, and the policy under the agent's."""
    if (defaults := modes.users_defaults.get()) == modes.PLAIN:
        _stagger(agent, steps)
        return agent.env.rollout(steps, policy)
    with modes.using(defaults):
        _stagger(agent, steps)
        return agent.env.rollout(steps, policy and _plainly(policy))


def _plainly(policy: PolicyFn) -> PolicyFn:
    """`policy`, for an env that runs under other defaults of PyTorch's than the agent."""
    act: Any = modes.using(modes.PLAIN)(lambda obs: policy(obs))
    if reset := reset_of(policy):
        act.reset = reset
    return act


def _stagger(agent: Learner, steps: int) -> None:
    """Episodes of one length stay in step, so a short rollout sees only one phase of them and
    the policy forgets the others. Restart the slots whose turn comes in the next `steps`."""
    span = agent.config.stagger_steps if agent.num_envs > 1 else 0
    taken = agent.steps // (agent.num_envs * across_ranks.processes())
    if 0 < taken < span:
        turns = np.arange(agent.num_envs) * span // agent.num_envs
        due = (taken <= turns) & (turns < taken + steps)
        if due.any():
            agent.env.reset(mask=due)
