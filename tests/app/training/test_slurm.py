"""`train` and `image` under a real SLURM, whose daemons these tests start on loopback and stop."""

import getpass
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.app.training.helpers import assert_same_runs, config, environment, free_port

pytestmark = pytest.mark.long

SEARCHED = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
WIRELAP = f"{shlex.quote(sys.executable)} -m wirelap"
# The node claims four cores and two GPUs, for which empty files stand in.
SETTINGS = """\
ClusterName=wirelap
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller}
SlurmdPort={node}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={root}/munge.socket
StateSaveLocation={root}
SlurmdSpoolDir={root}/spool
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
MessageTimeout=60
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture(scope="module")
def slurm():
    """Yield a function that runs one of SLURM's commands, and returns what it printed."""
    for program in ("munged", "slurmctld", "slurmd", "sinfo", "sbatch", "salloc", "srun"):
        if not shutil.which(program, path=SEARCHED):
            pytest.skip(f"{program} is not installed; Debian's slurm-wlm has it")
    with ExitStack() as stack:
        root = Path(stack.enter_context(TemporaryDirectory()))
        ports = {"controller": free_port(), "node": free_port()}
        host, user = socket.gethostname().partition(".")[0], getpass.getuser()
        (root / "slurm.conf").write_text(SETTINGS.format(root=root, host=host, user=user, **ports))
        (root / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # v2 would need systemd
        (root / "gres.conf").write_text(f"Name=gpu File={root}/gpu[0-1]\n")
        for name in ("gpu0", "gpu1", "munge.key"):
            (root / name).touch(0o600)
        (root / "munge.key").write_bytes(os.urandom(128))
        root.chmod(0o711)  # munged asks that anyone can reach its socket
        env = environment(SLURM_CONF=root / "slurm.conf", PATH=SEARCHED)
        env = {k: v for k, v in env.items() if k == "SLURM_CONF" or not k.startswith("SLURM_")}
        del env["MASTER_ADDR"]  # wirelap is to find it
        log = stack.enter_context((root / "log").open("w"))

        def start(*command):
            daemon = subprocess.Popen(command, env=env, stdout=log, stderr=log)
            stack.callback(daemon.wait, 60)
            stack.callback(daemon.terminate)

        def run(*command):
            done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
            assert done.returncode == 0, done.stdout + done.stderr
            return done.stdout + done.stderr

        def wait_until(ready):
            deadline = time.monotonic() + 60
            while not ready():
                if time.monotonic() > deadline:
                    pytest.skip(f"SLURM does not start here: {(root / 'log').read_text()[-2000:]}")
                time.sleep(0.5)

        def is_idle():
            command = ["sinfo", "--noheader", "--format=%t"]
            return subprocess.run(command, env=env, capture_output=True).stdout.strip() == b"idle"

        files = (f"--{name}-file={root}/munge.{name}" for name in ("key", "pid", "seed"))
        start("munged", "--foreground", f"--socket={root}/munge.socket", *files)
        wait_until((root / "munge.socket").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "localhost")
        wait_until(is_idle)
        try:
            yield run
        finally:
            run("scancel", f"--user={user}")


@pytest.fixture
def image(ok):
    """The command that images three files, which must be written once each."""
    for seed in range(3):
        ok("simulate", config(), "--seed", seed, "--events", 1, "-o", f"in/{seed}.h5")
    return f"{WIRELAP} image small.toml 'in/*.h5' --tag deposplat -o 'out/{{name}}.h5'"


def assert_each_imaged_once(printed, tasks):
    assert [printed.count(f"out/{seed}.h5") for seed in range(3)] == [1, 1, 1], printed
    assert all(f"Task {rank} of {tasks} takes" in printed for rank in range(tasks)), printed
    assert sorted(path.name for path in Path("out").iterdir()) == ["0.h5", "1.h5", "2.h5"]


def test_a_batch_job_of_four_tasks(slurm, train, image):
    train(config(training__batch=4), "-o", "one")
    Path("job.sh").write_text(
        f"#!/bin/sh -e\nsrun -n 4 {WIRELAP} train {config()} --device cpu -o four\n"
        f"srun -n 2 {image}\n"
    )
    try:
        slurm("sbatch", "--wait", "-n", "4", "-o", "job.out", "job.sh")
    finally:
        print(printed := Path("job.out").read_text())
    assert printed.count("Trained in") == 1 and "on 4 x cpu" in printed
    assert_same_runs("one", "four", 1e-4)
    assert_each_imaged_once(printed, 2)


@pytest.mark.parametrize("job", ["interactive", "bash"])
def test_srun_inside_salloc_with_a_gpu_for_each_task(slurm, train, image, job):
    train(config(training__batch=2), "-o", "one")
    script = f"srun {WIRELAP} train {config()} --device cpu -o two"
    # Without srun, a command in the allocation runs once, and takes every file.
    script += f" && srun {image}" if job == "interactive" else f" && {image}"
    printed = slurm("salloc", "-J", job, "-n", "2", "--gpus-per-task=1", "sh", "-c", script)
    assert printed.count("Trained in") == 1 and "on 2 x cpu" in printed
    assert_same_runs("one", "two", 1e-4)
    assert_each_imaged_once(printed, 2 if job == "interactive" else 0)
