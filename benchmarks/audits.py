"""Holds each shipped recipe's graphs to eager code: `python -m benchmarks.audits [RECIPE ...]`.

Each recipe trains compiled for a while, audited far more often than usual, to show false alarms.
With `--cost`, whole default runs are timed instead, for the share that audits take.
"""

import argparse
import tempfile
import time
import warnings
from collections.abc import Iterator
from typing import Any

from surefoot.agents.agent import AnyAgent
from surefoot.agents.recipe import shipped
from surefoot.compiling import audit, graphs
from surefoot.compiling.dynamo import Call, Captures
from surefoot.core.errors import SurefootError
from surefoot.runs import build


def recipes() -> Iterator[str]:
    for algorithm, tasks in shipped().items():
        needs_more = ("default", "any ", "surefoot/G1Imitate", "simple_spread")
        if algorithm != "bc":
            yield from (f"{algorithm}:{task}" for task in tasks if not task.startswith(needs_more))


def settings_of(recipe: str, **changes: object) -> dict[str, object]:
    algorithm, task = recipe.split(":")
    return build.resolve({"algorithm": algorithm, "task": task, "seed": 0, **changes})


def agent_of(recipe: str, **changes: object) -> AnyAgent:
    """A student gets an untrained teacher."""
    algorithm, task = recipe.split(":")
    with tempfile.TemporaryDirectory() as folder:
        if algorithm == "distill":
            changes["teacher"] = path = f"{folder}/teacher.safetensors"
            teacher = agent_of(f"ppo:{task}")
            with teacher.env:
                teacher.save(path, training_state=False)
        return build.build_agent(settings_of(recipe, **changes))


def survey(recipe: str, audits: int) -> str:
    """Trains until one function that writes has been audited so often."""
    counts, real = {True: 0, False: 0}, audit.audit

    def counted(call: Call, captures: Captures, graph: graphs.Graph, inputs: Any) -> object:
        counts[bool(graph.written(inputs))] += 1
        return real(call, captures, graph, inputs)

    audit.audit, graphs._LONGEST_AUDIT_GAP = counted, 7
    with warnings.catch_warnings(record=True) as caught:
        agent = agent_of(recipe, compile=True)
        try:
            agent.learn(10**9, lambda _: counts[True] < audits)
            alarms = [x.unfit for x in agent._training_state.compiler.histories.values() if x.unfit]
        except SurefootError as error:
            alarms = [str(error)]
        finally:
            audit.audit = real
            agent.env.close()
    alarms += [str(x.message) for x in caught if "Surefoot" in x.category.__name__]
    return (
        f"{agent.steps:,} steps, {sum(counts.values())} audits: {'; '.join(alarms) or 'no alarm'}"
    )


def cost(recipe: str) -> str:
    run, start = settings_of(recipe), time.perf_counter()
    agent = agent_of(recipe)
    with agent.env:
        agent.learn(run["steps"])
    seconds = time.perf_counter() - start
    audits = agent._training_state.compiler.seconds_spent["auditing"]
    return f"audits took {audits:.2f} s of {seconds:.0f} s, {audits / seconds:.2%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", metavar="ALGORITHM:TASK", default=list(recipes()))
    parser.add_argument("--audits", type=int, default=60, help="of updates, for each recipe")
    parser.add_argument("--cost", action="store_true")
    args = parser.parse_args()
    for recipe in args.recipes:
        print(f"{recipe}: {cost(recipe) if args.cost else survey(recipe, args.audits)}", flush=True)


if __name__ == "__main__":
    main()
