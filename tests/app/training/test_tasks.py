"""Several processes, under torchrun and srun, match one with the whole batch."""

import subprocess
import sys

import pytest
import torch

from tests.app.training.helpers import (
    ON_LOOPBACK,
    TRAIN,
    assert_same_runs,
    config,
    environment,
    free_port,
    refused,
)
from wirelap.app.training import launch
from wirelap.app.training.folder import locked
from wirelap.configs.training import LoopConfig


def srun(rank, count=2, job="interactive"):
    """What `srun -n 2` sets inside `salloc`: no SLURM_NTASKS_PER_NODE."""
    names = {"JOB_NAME": job, "JOB_ID": 7, "STEP_ID": 0, "NNODES": 1, "NODEID": 0}
    names |= {"NTASKS": count, "STEP_NUM_TASKS": count, "PROCID": rank, "LOCALID": rank}
    return {f"SLURM_{name}": str(value) for name, value in names.items()}


def test_two_tasks_with_a_users_class_on_unlike_anodes_match_one(train, monkeypatch):
    keys = {"detector": "unlike.toml", "anodes": "all", "model__kind": "own.py:Net"}
    train(config(training__batch=4, **keys), "-o", "one")
    arguments, port = [config(training__batch=2, **keys), "-o", "two"], {"MASTER_PORT": free_port()}
    for name, value in (srun(0) | ON_LOOPBACK | port).items():
        monkeypatch.setenv(name, value)
    with subprocess.Popen(
        [sys.executable, *TRAIN, *arguments],
        env=environment(**srun(1)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as other:
        try:
            done = train(*arguments)
            printed = other.communicate(timeout=120)[0]
        finally:
            other.kill()
    assert "on 2 x cpu" in done.stderr and "by anode, 0: 6, 5: 5, 7: 5" in done.stdout
    assert other.returncode == 0 and "nanobind" not in printed and "Trained" not in printed
    assert_same_runs("one", "two", 1e-4)


@pytest.mark.parametrize("job", ["interactive", "bash", "train.sh"])
def test_a_task_that_sees_one_gpu_of_four_joins_on_that_one(monkeypatch, job):
    """As under `srun -n 4 --gpus-per-task=1`. Only the GPU and the meeting are stood in for."""
    for name, value in srun(3, 4, job).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("lightning.fabric.accelerators.cuda.num_cuda_devices", lambda: 1)
    monkeypatch.setattr("lightning.fabric.Fabric.launch", lambda self: None)
    monkeypatch.setattr("torch.distributed.destroy_process_group", lambda: None)
    monkeypatch.setattr("lightning.fabric.utilities.rank_zero.rank_zero_only.rank", 0)
    with launch.launched(LoopConfig(precision="32-true"), torch.device("cuda:0")) as fabric:
        assert (fabric.global_rank, fabric.world_size, str(fabric.device)) == (3, 4, "cuda:0")


def test_a_batch_script_without_srun_and_with_workers_trains_alone(train, monkeypatch):
    train(config(), "-o", "plain")
    for name, value in {"NTASKS": "4", "NNODES": "1", "NTASKS_PER_NODE": "4"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    if sys.platform == "linux":  # Workers that had to unpickle the map would take seconds to start.
        monkeypatch.setattr("wirelap.data.datasets.Crops.__reduce_ex__", None, raising=False)
    train(config(training__workers=2), "-o", "batch")
    assert_same_runs("plain", "batch", 0)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["cross-plane", "cellwise", "cell-conv"])
def test_torchrun_matches_one_process_with_twice_the_batch(train, kind):
    train(config(training__batch=4, model__kind=kind), "-o", "one")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    arguments = [config(training__batch=2, model__kind=kind), "-o", "two"]
    subprocess.run([sys.executable, *torchrun, *TRAIN, *arguments], env=environment(), check=True)
    assert_same_runs("one", "two", 1e-4)


@pytest.mark.long
def test_every_task_is_refused_a_folder_that_is_in_use(tmp_path):
    command, port = [sys.executable, *TRAIN, config(), "-o", "run"], free_port()
    with locked(tmp_path / "run"):
        tasks = [
            subprocess.Popen(
                command,
                env=environment(**srun(rank), MASTER_PORT=port),
                stderr=subprocess.PIPE,
                text=True,
            )
            for rank in range(2)
        ]
        for task in tasks:
            printed = task.communicate(timeout=120)[1]
            refused(
                subprocess.CompletedProcess(command, task.returncode, "", printed), "is running"
            )


def test_tasks_that_were_given_different_runs_are_refused(cli, monkeypatch):
    """As in `srun -n 2 sh -c 'wirelap train --seed $SLURM_PROCID'`. Task 0 is stood in for."""
    monkeypatch.setattr("lightning.fabric.Fabric.broadcast", lambda _, own: own | {"seed": 0})
    refused(cli("train", config(), "--seed", 1, "-o", "run"), "seed is 0 in task 0 and 1 in task")
