"""Which of the processes that `torchrun` or `srun` started this one is, read from the environment.

The commands that take many files share them out by it, training joins its processes by it, and
`--device` takes this task's own GPU from it.
"""

import os
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Task:
    """Process `rank` of `count`, and number `local_rank` on its own node."""

    rank: int = 0
    count: int = 1
    local_rank: int = 0
    launcher: Literal["torchrun", "srun"] | None = None


def this_task() -> Task:
    """This process's place. One that no launcher started is task 0 of 1."""
    env = os.environ
    # torchrun comes first: srun may have started one torchrun on each node.
    if {"RANK", "WORLD_SIZE", "LOCAL_RANK"} <= env.keys():
        return Task(int(env["RANK"]), int(env["WORLD_SIZE"]), int(env["LOCAL_RANK"]), "torchrun")
    # A batch script and the shell of salloc see SLURM_NTASKS too, but they run once. Only srun
    # sets SLURM_STEP_NUM_TASKS. With --pty it gives one task a shell, whose commands run once too.
    in_shell = "SLURM_PTY_PORT" in env and os.isatty(0)
    if {"SLURM_STEP_NUM_TASKS", "SLURM_PROCID"} <= env.keys() and not in_shell:
        rank, count = int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"])
        return Task(rank, count, int(env.get("SLURM_LOCALID", 0)), "srun")
    return Task()
