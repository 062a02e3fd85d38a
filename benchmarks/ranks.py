"""P1 on processes of one core each, under torchrun. Run as a module, it is one such process."""

import os
import subprocess
import sys

from benchmarks.harness import Work


def ranks(count: int, steps: int) -> Work:
    """Each rank does P1's work, so two ranks take twice the steps in an iteration."""
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={29_510 + count}"]
    job = subprocess.Popen(
        [*launcher, "-m", __name__, str(steps * count)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        env={**os.environ, "OMP_NUM_THREADS": "1"},
    )

    def work() -> float:
        print(file=job.stdin, flush=True)
        return float(job.stdout.readline())

    return work


if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])

    from benchmarks.training import surefoot_ppo
    from surefoot.agents import distributed

    train = surefoot_ppo("ppo-cheetah", int(sys.argv[1]), "cpu")
    train()
    while distributed.from_first(rank == 0 and bool(sys.stdin.readline())):
        taken = train()
        if rank == 0:
            print(taken, flush=True)
