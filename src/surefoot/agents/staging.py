"""Where a policy is scored or watched: in an env that it fits, and apart from any training."""

import contextlib
import copy
from collections.abc import Iterator

from gymnasium.spaces import Box

from surefoot.agents.acting import seen_space
from surefoot.agents.agent import Agent, AnyAgent
from surefoot.core import masks, seeding, snapshot, spaces
from surefoot.core.errors import ConfigError
from surefoot.engines.serial import GymSlot
from surefoot.envs import description
from surefoot.envs.env import Env, PolicyFn
from surefoot.envs.factories import env_that_steps
from surefoot.envs.make import borrowed
from surefoot.transforms import Transform


@contextlib.contextmanager
def staged(
    agent_or_policy: AnyAgent | PolicyFn | None, source: object, seed: int = 0
) -> Iterator[Env]:
    """The env, or a stand-in if an agent trains in it. Nothing done there reaches a training."""
    with seeding.separate_generators(seed), contextlib.ExitStack() as stack:
        env = source if isinstance(source, Env) else env_that_steps(source)
        env = env or stack.enter_context(made_for(agent_or_policy, source))
        if isinstance(agent_or_policy, Agent):
            require_fit(agent_or_policy, env)
        yield stack.enter_context(_stand_in(env)) if env._root._trains else env


@contextlib.contextmanager
def made_for(agent_or_policy: AnyAgent | PolicyFn | None, source: object) -> Iterator[Env]:
    """An env of one slot, which an agent drives and sees as it did in training."""
    state = agent_or_policy._training_state if isinstance(agent_or_policy, Agent) else None
    trained = state.describe_env()["arguments"] if state else {}
    names = ("action_mask", "action_repeat", "max_episode_steps")
    alike = {name: trained[name] for name in names if name in trained}
    with borrowed(source, **alike) as env:
        if state and env_that_steps(source) is not env:
            require_no_statistics(env)
        yield state.transform(env) if state and state.transform else env


@contextlib.contextmanager
def _stand_in(env: Env) -> Iterator[Env]:
    """A second env in the state of `env`. If none can be made, `env` itself, put back after."""
    root, clone = env._root, env._root._spec.clone
    if any(root._visit(lambda slot: slot.attributes.hold(snapshot.FILE))):
        clone = None  # a second env would write over that log
    if not root._spec.saves_episodes and not clone:
        raise ConfigError(
            f"{env.name} can be neither copied nor saved, so playing in it would disturb the agent "
            "that trains there. Make a second env for this."
        )
    if env.requires_grad:
        env.detach()  # a transform's frames cannot be copied with their graph
    with contextlib.ExitStack() as stack:
        if clone and not shares_simulators(twin := clone(root.num_envs), root):
            saved = root._visit(lambda slot: slot.attributes.save()["attributes"])

            def put_back(slot: GymSlot) -> None:
                slot.attributes.load(saved[slot.number])

            stack.callback(root._visit, put_back)  # the two share their classes' attributes
            stack.enter_context(twin).reset(0)
            for name, value in root._changed_attributes().items():
                twin._root._restore_attr(name, value)
            twin._visit(put_back)
            yield _wrapped_like(env, twin)
        else:
            env.observe()  # a state is whole only once episodes are under way
            stack.callback(env.load_state_dict, env.state_dict())
            yield _wrapped_like(env, root)


def _wrapped_like(env: Env, root: Env) -> Env:
    """`root` within copies of the transforms of `env`, which may keep running statistics."""
    if not isinstance(env, Transform):
        return root
    return copy.deepcopy(env, {id(env.env): _wrapped_like(env.env, root), id(env._spec): env._spec})


def require_no_statistics(env: Env) -> None:
    if any(env._root._visit(lambda slot: slot.env.has_wrapper_attr("obs_rms"))):
        raise ConfigError(
            f"A second {env.name} would lack the statistics of its NormalizeObservation. Use "
            "sf.evaluate in the training env, or train with normalize_observations=True instead."
        )


def shares_simulators(one: Env, other: Env) -> bool:
    """Whether stepping one would move the other. A factory may hand out the same env twice."""
    ours, theirs = (set(env._root._visit(GymSlot.identity)) for env in (one, other))
    return one._root is other._root or bool(ours & theirs)


def require_fit(agent: AnyAgent, env: Env) -> None:
    if not env._spec.asked_for and (found := misfits(agent, env)):
        raise ConfigError(
            f"{env.name} does not fit the agent: {'; '.join(found)}. Make it, and wrap it, like "
            f"the training env, or give sf.evaluate agent.session({env.num_envs}) to try it anyway."
        )


def misfits(agent: AnyAgent, env: Env) -> list[str]:
    """A phrase for each way in which `env` differs from what the agent's policy was trained for.

    It compares the observations that the actor sees, the actions, the action repeat and, where both
    tasks have one, their `deployment`: a robot's joints, gains and gait.
    """
    seen = spaces.by_path(seen_space(agent))
    given, found = spaces.by_path(env.observation_space), []
    for path, leaf in seen.items():
        what, other = f"the observation {path!r}" if path else "the observation", given.get(path)
        if isinstance(leaf, Box) and isinstance(other, Box) and leaf.shape == other.shape:
            continue  # other bounds, as in a larger maze, change no meaning
        if other is None:
            entries = ", ".join(map(repr, given)) if "" not in given else "a single array"
            found.append(f"it sees {what}, and the env gives {entries}")
        elif not spaces.same(leaf, other):
            found.append(f"it sees {what} in {leaf}, and the env's is in {other}")
    if not spaces.same(own := agent.action_space, env.action_space):
        found.append(f"it acts in {own}, and the env takes actions in {env.action_space}")
    trained = agent._training_state.describe_env()
    if found and trained["arguments"].get("action_mask") and masks.MASK not in given:
        found = ["it was trained with action_mask=True, and the env has no mask"]
    then, now = (x.get("action_repeat") for x in (trained["arguments"], env._spec.arguments))
    if then != now:
        found.append(f"it was trained with action_repeat={then}, and the env has {now}")
    if not found and (keys := description.other_controls(trained, env)):
        found.append(f"its task had another {', '.join(keys)}")
    return found
