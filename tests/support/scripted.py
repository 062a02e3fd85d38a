"""An agent that runs any function, to compare compiled calls with eager ones."""

import contextlib

import torch

import surefoot as sf


class Scripted(sf.Agent):
    """`setup(agent)` builds it, and each iteration adds `script(agent, index)` to its results."""

    def __init__(self, setup, script, compile, **settings):
        self.setup, self.script, self.results = setup, script, []
        config = sf.AgentConfig(compile=compile, **settings)
        super().__init__(sf.make("Pendulum-v1", seed=0), config, seed=0)

    def build(self, networks):
        self.policy = torch.nn.Identity()
        self.setup(self)

    def iterate(self):
        self.collect(1)
        result = self.script(self, self.steps - 1)
        self.results.append(sf.tree.map(lambda x: torch.as_tensor(x).detach().clone(), result))
        return {}


def both_ways(setup, script, iterations=4, compile=True):
    """Check that compiled results are eager's, and return the compiled agent."""
    eager = Scripted(setup, script, False).learn(iterations)
    compiled = Scripted(setup, script, compile).learn(iterations)
    torch.testing.assert_close(compiled.results, eager.results)
    return compiled


@contextlib.contextmanager
def multiplying_in(precision, backend):
    usual, backend.fp32_precision = backend.fp32_precision, precision
    try:
        yield
    finally:
        backend.fp32_precision = usual
