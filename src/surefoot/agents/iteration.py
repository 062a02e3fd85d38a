"""One iteration of an agent: its surroundings, its schedule and its metrics."""

import dataclasses
import time
from collections.abc import Mapping

import numpy as np

from surefoot.agents.config import has_schedule
from surefoot.agents.metrics import AXES, Metrics
from surefoot.agents.state import Learner, threads_for
from surefoot.core.errors import ConfigError, warn_once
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
    work = inventory.multiplications * getattr(config, "batch_size", agent.num_envs)
    with state.stream, modes.plain_torch():
        state.compiler.prepare(config, agent.steps)
        inventory.set_training(True)
        try:
            with threads_for(work), state.settings.watching(config):
                diagnostics = agent.iterate()
        finally:
            inventory.set_training(False)
        steps = agent.steps - state.iteration_start
        if encoders := inventory.with_statistics:
            with threads_for(work):
                vars(agent)["_observation_sample"].teach(encoders, inventory.modules, steps)

    method = f"{type(agent).__name__}.iterate"
    if not steps:
        raise ConfigError(f"{method} took no steps: call self.collect.")
    if not isinstance(diagnostics, Mapping):
        raise ConfigError(f"{method} must return a dict of metrics, not {diagnostics!r}.")
    # Many short calls of `learn` hide their total, so a run is taken to have a fifth left at least.
    state.compiler.weigh(max(state.goal - agent.steps, agent.steps / 4) / steps)
    state.has_learnt |= bool(diagnostics)
    skips = sum(x.skipped for x in inventory.modules if isinstance(x, Adam))
    logged = state.statistics.add_diagnostics({**diagnostics, "skipped_updates": skips})
    if skipped := logged["skipped_updates"]:
        _check_optimizers(agent)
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
        start, end = vars(agent)["_further_fall"] = [now, state.goal]
    return max(0.5, 1 - start / end) * (end - now) / (end - start)


def stagger(agent: Learner, steps: int) -> None:
    """Episodes of one length stay in step, so a short rollout sees only one phase of them and
    the policy forgets the others. Restart the slots whose turn comes in the next `steps`."""
    span = agent.config.stagger_steps if agent.num_envs > 1 else 0
    taken = agent.steps // (agent.num_envs * across_ranks.processes())
    if 0 < taken < span:
        slots = np.arange(agent.num_envs)
        turns = (slots - slots % agent.env.group_size) * span // agent.num_envs
        due = (taken <= turns) & (turns < taken + steps)
        if due.any():
            agent.env.reset(mask=due)


def _check_optimizers(agent: Learner) -> None:
    state = agent._training_state
    for adam in (x for x in state.inventory.modules if isinstance(x, Adam)):
        steps, skipped = int(adam.steps), int(adam.skipped)
        if state.stalls.get(adam, (None, 0))[0] != steps:
            state.stalls[adam] = steps, skipped
        if skipped - state.stalls[adam][1] >= _MOST_SKIPS:
            raise ConfigError(
                f"{_MOST_SKIPS} updates in a row had gradients that were not finite. Lower the "
                "learning rate or reward_scale, and see that your own networks give finite numbers."
            )
