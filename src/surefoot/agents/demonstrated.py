"""The base of agents that take `demonstrations=`."""

import dataclasses
import hashlib
import os
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from surefoot.agents import demonstrations as recordings
from surefoot.agents.agent import Agent, ConfigT, PolicyT
from surefoot.agents.demonstrations import Demonstrations
from surefoot.core import tree
from surefoot.nn import modes


class LearnsFromDemonstrations(Agent[ConfigT, PolicyT]):
    """An `Agent` that also takes `demonstrations`, as an argument or as its config's setting.

    They are a `Demonstrations`, anything that one is made from, or the path of a saved one. What
    the agent keeps of them goes into its checkpoints.
    """

    def __init__(
        self,
        env: Any,
        config: ConfigT | None = None,
        *,
        demonstrations: Any = None,
        **arguments: Any,
    ) -> None:
        super().__init__(env, config, **arguments)
        self._training_state.settings.in_build.add("demonstrations")
        given = vars(self.config)["demonstrations"] if demonstrations is None else demonstrations
        name = os.fspath(given) if isinstance(given, str | os.PathLike) else None
        if name and not name.startswith("minari:"):
            name = os.path.abspath(os.path.expanduser(name))
        vars(self)["config"] = dataclasses.replace(self.config, demonstrations=name)  # type: ignore[call-arg]
        steps = None if given is None else recordings.read(given)
        with modes.plain_torch():
            self.take_in(steps)
        if steps is not None:
            columns = sorted(tree.paths(vars(steps)).items())
            data = b"".join(column.numpy().tobytes() for _, column in columns)
            self._demonstrations_digest = hashlib.sha256(data).hexdigest()

    @abstractmethod
    def take_in(self, demonstrations: Demonstrations | None) -> None:
        """Keep what is needed of them in the agent's attributes. It follows `build`, in a new agent
        and not in a loaded one."""

    def learns_from(self) -> Mapping[str, object]:
        digest = getattr(self, "_demonstrations_digest", None)
        return {"the demonstrations": digest} if digest else {}
