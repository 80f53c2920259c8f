import csv
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch

import wirelap as wl
from wirelap.app.training.setup import configured, maps_of
from wirelap.configs.training import TrainingConfig
from wirelap.models.runs import Checkpoint, open_log

STORED = Path(__file__).parent / "fixtures" / "checkpoint-v1.ckpt"
SMALL = 'extends = "toy"\nheight = 100.0\nwidth = 60.0\n'
DEFAULTS = {
    "detector": "small.toml",
    "model.width": 4,
    "model.depth": 1,
    "simulation.ticks": 64,
    "simulation.held_out": 3,
    "training.steps": 6,
    "training.checkpoint_every": 3,
}
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
TRAIN = ["-m", "wirelap", "train", "--device", "cpu"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("small.toml").write_text(SMALL)


def config(name="train.toml", **keys):
    keys = DEFAULTS | {key.replace("__", "."): value for key, value in keys.items()}
    Path(name).write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items()))
    return name


@pytest.fixture
def train(cli):
    def run(*args):
        done = cli("train", "--device", "cpu", *args)
        assert done.returncode == 0, done.stderr
        return done

    return run


def refused(done, *parts):
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert all(part in done.stderr.splitlines()[-1] for part in parts), done.stderr


def logged(run, column="loss"):
    with Path(run, "metrics.csv").open() as file:
        return [float(row[column]) for row in csv.DictReader(file) if row[column]]


def assert_same_runs(a, b, tolerance):
    weights = (Checkpoint.load(run).state["network"] for run in (a, b))
    torch.testing.assert_close(*weights, atol=tolerance, rtol=0)
    for column in ("step", "loss", "held_out_loss"):
        np.testing.assert_allclose(logged(a, column), logged(b, column), atol=tolerance, rtol=0)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def test_from_frames_to_a_file_for_wire_cell(cli, train):
    name = config(data__files=["sim.tar.gz"], data__crop=12, training__steps=40)
    assert cli("simulate", name, "-o", "sim.tar.gz", "--events", 8).returncode == 0
    assert "Holding out 1 event(s)" in train(name, "-o", "run").stderr
    assert logged("run", "held_out_loss")[-1] < 0.8 * logged("run", "held_out_loss")[0]

    scores = json.loads(cli("evaluate", "run", "sim.tar.gz", "--json", "--displays", 1).stdout)
    assert scores["events"] == 8 and scores["planes"]["W"]["roi_efficiency"] > 0.5
    for plane in scores["planes"].values():
        assert sum(row["true_rois"] for row in plane["by_angle"].values()) == plane["true_rois"]
    written = {path.name for path in Path("run/evaluation").iterdir()}
    assert written == {"scores.json", "curves.png", "angles.png", "event-0.png"}

    service, finder = json.loads(cli("export", "run", "-o", "net.ts").stdout)
    assert finder["type"] == "DNNROIFindingMultiPlane" and finder["data"]["sort_chanids"]
    assert finder["data"]["intags"] == ["loose_lf0", "tight_lf0"]
    assert (finder["data"]["input_scale"], finder["data"]["tick_per_slice"]) == (1 / 4000, 4)
    cells = wl.build("small.toml")
    frame = torch.randn(1, 2, len(cells.planes), 50)
    expected = Checkpoint.load("run").network(cells)(frame).sigmoid()
    torch.testing.assert_close(torch.jit.load(service["data"]["model"])(frame), expected)


def test_a_baseline_on_simulation_exports_one_plane(cli, train):
    train(config(), "--model", "unet")
    done = cli("evaluate", "runs/train", "--displays", 0)
    assert "scores of 3 event(s)" in done.stderr and "W   all" in done.stdout
    _, finder = json.loads(cli("export", "runs/train", "-o", "v.ts", "--plane", "v").stdout)
    assert (finder["type"], finder["data"]["plane"]) == ("DNNROIFinding", 1)


def test_mixed_precision_follows_float32(train):
    train(config(), "-o", "full")
    train(config(training__precision="bf16-mixed"), "-o", "mixed")
    assert logged("mixed") != logged("full")
    np.testing.assert_allclose(logged("mixed"), logged("full"), rtol=0.05)


@pytest.mark.parametrize("kind", ["cross-plane", pytest.param("cellwise", marks=pytest.mark.long)])
def test_two_processes_match_one_with_twice_the_batch(train, kind):
    train(config(training__batch=4, model__kind=kind), "-o", "one")
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launch += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    arguments = [config(training__batch=2, model__kind=kind), "-o", "two"]
    subprocess.run([sys.executable, *launch, *TRAIN, *arguments], env=ENVIRONMENT, check=True)
    assert_same_runs("one", "two", 1e-4)


@pytest.mark.long
@pytest.mark.parametrize("nodes", [1, 2])
def test_slurm_tasks_match_one_process(cli, train, nodes):
    cli("simulate", config(), "-o", "sim.h5")
    train(config(training__batch=2, data__files=["sim.h5"]), "-o", "one")
    job = {"SLURM_NTASKS": 2, "SLURM_NNODES": nodes, "SLURM_NTASKS_PER_NODE": 2 // nodes}
    job |= {"SLURM_STEP_ID": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command, tasks = [sys.executable, *TRAIN, config(data__files=["sim.h5"]), "-o", "two"], []
    for rank in range(2):
        node, local = divmod(rank, 2 // nodes)
        task = job | {"SLURM_PROCID": rank, "SLURM_LOCALID": local, "SLURM_NODEID": node}
        tasks.append(subprocess.Popen(command, env=ENVIRONMENT | {k: str(task[k]) for k in task}))
    assert [task.wait(120) for task in tasks] == [0, 0]
    assert_same_runs("one", "two", 1e-4)


def test_a_batch_script_without_srun_and_with_workers_trains_alone(train, monkeypatch):
    train(config(), "-o", "plain")
    for name, value in {"NTASKS": "4", "NNODES": "1", "NTASKS_PER_NODE": "4"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    train(config(training__workers=2), "-o", "batch")
    assert_same_runs("plain", "batch", 0)


def test_a_killed_run_resumes_to_the_same_weights(train):
    name = config(training__steps=60, training__checkpoint_every=7)
    train(name, "-o", "whole")
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    process = subprocess.Popen(
        [sys.executable, *TRAIN, name, "-o", "cut"], env=os.environ | threads
    )
    log = Path("cut/metrics.csv")
    while process.poll() is None and not (log.exists() and log.read_text().count("\n") > 10):
        time.sleep(0.005)
    process.kill()
    assert process.wait() == -signal.SIGKILL and Checkpoint.load("cut").step < 60
    assert "Resuming from step" in train("-o", "cut", "--resume").stderr
    assert_same_runs("whole", "cut", 0)


def test_a_run_is_neither_overwritten_nor_changed(cli, train):
    train(config(), "-o", "run", "--resume")
    before = Path("run/last.ckpt").read_bytes()
    refused(cli("train", config(), "-o", "run"), "holds a run", "--resume")
    refused(cli("train", config(data__rebin=2), "-o", "run", "--resume"), "data.rebin = 4, not 2")
    refused(cli("train", "-o", "typo", "--resume"), "typo: it holds no checkpoint")
    assert "already at step 6" in train(config(), "-o", "run", "--resume").stdout
    assert Path("run/last.ckpt").read_bytes() == before
    train("-o", "run", "--resume", "--steps", 8)
    assert logged("run", "step") == list(range(1, 9))
    Path("run/last.ckpt").rename("copy.pt")
    refused(cli("export", "copy.pt", "-o", "copy.pt"), "overwrite the input")


def test_a_map_with_another_fingerprint_is_refused(cli, train):
    train(config(), "-o", "run")
    cells = wl.build("small.toml")
    cells.save("same.h5")
    assert cli("export", "run", "-o", "a.ts", "--map", "same.h5").returncode == 0
    cells.with_rows(cells.channel_ids[::-1]).save("other.h5")
    for command in (
        ("evaluate", "run", "--map", "other.h5"),
        ("export", "run", "-o", "a.ts", "--map", "other.h5"),
        ("train", config(cells="nearest"), "-o", "run", "--resume", "--steps", 9),
    ):
        refused(cli(*command), "last.ckpt", f"fingerprint {cells.fingerprint}")


def test_a_run_follows_a_detector_file_that_moved(cli, train, monkeypatch):
    train(config(), "-o", "run")
    Path("small.toml").rename("moved.toml")
    refused(cli("train", "run", "--resume"), "it is a run", "-o RUN")
    train("-o", "run", "--resume", "--steps", 7, "--map", "moved.toml")
    monkeypatch.chdir("run")
    assert cli("export", ".", "-o", "a.ts").returncode == 0


def test_a_run_whose_truth_has_the_tag_of_an_input_exports(cli, train):
    data = {"data__files": ["a.h5"], "data__truth_files": ["a.h5"], "data__truth": "tight_lf"}
    assert cli("simulate", config(**data), "-o", "a.h5", "--events", 2).returncode == 0
    train(config(**data), "-o", "run", "--steps", 1)
    assert cli("export", "run", "-o", "a.ts").returncode == 0
    Path("run/evaluation").mkdir()
    Path("run/evaluation/angles.png").write_text("of other events")
    assert cli("evaluate", "run", "--displays", 0).returncode == 0
    assert not Path("run/evaluation/angles.png").exists()


def test_the_log_keeps_the_steps_of_the_checkpoint_and_spares_other_files(cli):
    with open_log(Path("run"), 0) as log:
        log.write("4,.4\n5,.5\n6,.6\n1")
    open_log(Path("run"), 5).close()
    assert logged("run", "step") == [4, 5]
    Path("metrics.csv").write_text("mine\n")
    refused(cli("train", config(), "-o", "."), "metrics.csv: training would overwrite it")
    assert Path("metrics.csv").read_text() == "mine\n"


def test_a_damaged_checkpoint_is_refused_or_gives_the_same_weights():
    whole, random = STORED.read_bytes(), np.random.default_rng(0)
    expected = Checkpoint.load(STORED).state
    for place in random.integers(len(whole), size=40):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << random.integers(8)
        Path("bad.ckpt").write_bytes(damaged)
        with suppress(wl.InputError):
            state = Checkpoint.load("bad.ckpt").state
            torch.testing.assert_close(state["network"], expected["network"], atol=0, rtol=0)


def test_faults_stop_a_run_and_leave_its_checkpoint(cli, train):
    cli("simulate", config(), "-o", "sim.tar", "--events", 4)
    train(config(data__files=["sim.tar"]), "-o", "run")
    before, resume = Path("run/last.ckpt").read_bytes(), ("-o", "run", "--resume", "--steps", 20)
    name = config(data__files=["sim.tar"], training__learning_rate=1e30)
    refused(cli("train", name, *resume), "sim.tar: event ", "the loss is nan at step 8")
    whole = Path("sim.tar").read_bytes()
    Path("sim.tar").write_bytes(whole[: len(whole) * 5 // 8])
    refused(cli("train", *resume), "sim.tar", "truncated", "event 2")
    assert Path("run/last.ckpt").read_bytes() == before


def test_bad_input_gets_one_message(cli):
    refused(cli("train", "nothing.toml"), "nothing.toml: no such file or preset")
    refused(cli("train", config(data__inputs=["gauss"])), "'gauss'", "loose_lf")
    refused(cli("train", config(), "--steps", 0), "training.steps")
    refused(cli("evaluate", ".", "--truth", "a.h5"), "one --truth for each")
    refused(cli("evaluate", "."), "last.ckpt: no such file")
    refused(cli("simulate", "-o", "sim.png"), "sim.png", ".h5")
    np.savez("d.npz", depo_data_0=np.ones((2, 7)))
    refused(cli("simulate", "--deposits", "d.npz", "-o", "d.npz"), "overwrite the input")
    for content in (STORED.read_bytes()[:5000], b"", b"step,loss\n", Path("d.npz").read_bytes()):
        Path("bad.ckpt").write_bytes(content)
        refused(cli("export", "bad.ckpt", "-o", "a.ts"), "bad.ckpt: it is no checkpoint")
    torch.save({"format_version": 99}, "bad.ckpt")
    refused(cli("evaluate", "bad.ckpt"), "format version is 99")


def test_files_bring_in_every_anode_that_is_wired_alike():
    anodes = "anodes = [{ident = 0}, {ident = 5, planes.W.shift = 2.0}, {ident = 7}]"
    Path("small.toml").write_text(SMALL + anodes)
    base = TrainingConfig(detector="small.toml")
    maps = maps_of(configured(base, data={"files": ["x.h5"]}))
    assert [cells.faces[0][0] for cells in maps] == [0, 7]
    with pytest.raises(wl.InputError, match="anode 5 is not wired like anode 0"):
        maps_of(configured(base, anodes=[0, 5]))


def test_a_stored_checkpoint_opens_and_gives_the_same_result():
    checkpoint = Checkpoint.load(STORED)
    network = checkpoint.network(maps_of(checkpoint.config)[0])
    logits = network(torch.arange(2 * 252 * 6.0).reshape(1, 2, 252, 6).sin())
    assert logits[0, 0, ::100, 2].tolist() == pytest.approx(
        [-3.27169, -3.90817, -2.15767], abs=1e-4
    )
