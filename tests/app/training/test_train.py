import errno
import json
import resource
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import wirelap as wl
from tests.app.training.helpers import (
    TRAIN,
    assert_same_runs,
    config,
    environment,
    logged,
    refused,
)
from wirelap.app.training.folder import Logs
from wirelap.app.training.train import train_run
from wirelap.data import write_frames
from wirelap.data.simulator import SimulationConfig, Simulator
from wirelap.models.runs import Checkpoint, load_run


def test_from_frames_to_a_file_for_wire_cell(ok, train):
    name = config(
        data__files=["sim.tar.gz"], data__crop=12, training__steps=40, training__checkpoint_every=10
    )
    ok("simulate", name, "-o", "sim.tar.gz", "--events", 8)
    assert "Holding out 1 event(s)" in train(name, "-o", "run").stderr
    assert logged("run", "held_out_loss")[-1] < 0.9 * logged("run", "held_out_loss")[0]

    scores = json.loads(ok("evaluate", "run", "sim.tar.gz", "--json", "--displays", 1).stdout)
    assert scores["events"] == 8 and scores["planes"]["W"]["roi_efficiency"] > 0.5
    for plane in scores["planes"].values():
        assert sum(row["true_rois"] for row in plane["by_angle"].values()) == plane["true_rois"]
    written = {path.name for path in Path("run/evaluation").iterdir()}
    assert written == {"scores.json", "curves.png", "angles.png", "event-0.png"}

    ok("export", "run", "-o", "net.ts")
    run = load_run("run")
    frame = torch.randn(1, 2, len(run.cells.planes), 50)
    torch.testing.assert_close(
        torch.jit._serialization.load("net.ts")(frame), run.network(frame).sigmoid()
    )


def test_a_baseline_trains_on_simulation_into_a_folder_of_its_configs_name(evaluate, train):
    train(config(), "--model", "unet")
    done = evaluate("runs/train")
    assert "scores of 3 event(s)" in done.stderr and "W   all" in done.stdout


def test_mixed_precision_follows_float32(train):
    train(config(), "-o", "full")
    train(config(training__precision="bf16-mixed"), "-o", "mixed")
    assert logged("mixed") != logged("full")
    np.testing.assert_allclose(logged("mixed"), logged("full"), rtol=0.05)


def test_a_run_keeps_out_a_second_and_once_killed_resumes_to_the_same_weights(cli, train):
    name = config(
        model__kind="own.py:Net",
        model__args__noisy=True,
        training__loss="own.py:Dice",
        training__steps=7,
        training__workers=1,
    )
    train(name, "-o", "whole")
    with subprocess.Popen(
        [sys.executable, *TRAIN, name, "-o", "cut"],
        env=environment(OWN_WAITS_AT_STEP=4),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        assert process.stdout.readline() == b"waiting\n"
        for options in ((), ("--resume",)):
            refused(cli("train", name, "-o", "cut", *options), "another `wirelap train` is running")
        process.kill()
    assert Checkpoint.load("cut").step == 2 and len(logged("cut")) == 3
    # Its loader outlives it by some seconds, and must not hold the lock.
    assert "Resuming from step 2" in train(name, "-o", "cut", "--resume").stderr
    assert_same_runs("whole", "cut", 0)


def test_a_file_system_without_locks_is_named(train, monkeypatch):
    def lockf(*args):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.lockf", lockf)
    assert "run: its file system has no locks" in train(config(), "-o", "run", "--steps", 1).stderr


def test_a_run_is_neither_overwritten_nor_changed(cli, train):
    train(config(), "-o", "run", "--resume")
    before = Path("run/last.ckpt").read_bytes()
    refused(cli("train", config(), "-o", "run"), "holds a run", "--resume")
    refused(cli("train", config(data__rebin=2), "-o", "run", "--resume"), "data.rebin = 4, not 2")
    refused(cli("train", "-o", "typo", "--resume"), "typo: it holds no checkpoint")
    assert "already at step 4" in train(config(), "-o", "run", "--resume").stdout
    assert Path("run/last.ckpt").read_bytes() == before and not Path("typo").exists()
    train("-o", "run", "--resume", "--steps", 6)
    assert logged("run", "step") == list(range(1, 7))
    Path("run/last.ckpt").rename("copy.pt")
    refused(cli("export", "copy.pt", "-o", "copy.pt"), "overwrite the input")


def test_a_run_takes_its_own_map_under_any_name_and_no_other(cli, ok, train, monkeypatch):
    train(config(), "-o", "run", "--steps", 1)
    cells = wl.build("small.toml")
    cells.save("same.h5")
    assert len(load_run("run", detector="same.h5").cells) == len(cells)
    cells.with_rows(cells.channel_ids[::-1]).save("other.h5")
    for command in (
        ("evaluate", "run", "--map", "other.h5"),
        ("predict", "run", "a.h5", "-o", "b.h5", "--map", "toy"),
        ("export", "run", "-o", "a.ts", "--map", "other.h5"),
        ("train", config(cells="nearest"), "-o", "run", "--resume", "--steps", 9),
    ):
        refused(cli(*command), "last.ckpt", f"fingerprint {cells.fingerprint}")

    Path("small.toml").rename("moved.toml")
    refused(cli("train", "run", "--resume"), "it is a run", "-o RUN")
    train("-o", "run", "--resume", "--steps", 2, "--map", "moved.toml")
    monkeypatch.chdir("run")
    assert load_run(".").step == 2


def test_the_truth_may_have_the_tag_of_an_input_in_a_file_of_its_own(ok, evaluate, train):
    data = {"data__files": ["a.h5"], "data__truth_files": ["a.h5"], "data__truth": "tight_lf"}
    ok("simulate", config(**data), "-o", "a.h5", "--events", 2)
    train(config(**data), "-o", "run", "--steps", 1)
    Path("run/evaluation").mkdir()
    Path("run/evaluation/angles.png").write_text("of other events")
    evaluate("run")
    assert not Path("run/evaluation/angles.png").exists()


def test_the_log_keeps_the_steps_of_the_checkpoint_and_spares_other_files(cli):
    Logs(Path("run"), ("csv",), 0)
    with Path("run/metrics.csv").open("a") as log:
        log.write("4,.4\n5,.5\n6,.6\n1")
    Logs(Path("run"), ("csv",), 5)
    assert logged("run", "step") == [4, 5]
    Path("metrics.csv").write_text("mine\n")
    refused(cli("train", config(), "-o", "."), "metrics.csv: training would overwrite it")
    assert Path("metrics.csv").read_text() == "mine\n"


def test_tensorboard_has_what_the_csv_has_across_a_resume(train):
    name = config(training__loggers=["csv", "tensorboard"])
    train(name, "-o", "run", "--steps", 2)
    train(name, "-o", "run", "--resume")
    board = EventAccumulator("run/tensorboard").Reload()
    assert [event.step for event in board.Scalars("held_out_loss")] == [2, 4]
    for column in ("loss", "held_out_loss", "learning_rate"):
        values = [event.value for event in board.Scalars(column)]
        np.testing.assert_allclose(values, logged("run", column), rtol=1e-6)


def test_faults_stop_a_run_and_leave_its_checkpoint(cli, ok, train):
    ok("simulate", config(), "-o", "sim.tar", "--events", 4)
    train(config(data__files=["sim.tar"]), "-o", "run")
    before, resume = Path("run/last.ckpt").read_bytes(), ("-o", "run", "--resume", "--steps", 20)
    name = config(data__files=["sim.tar"], training__learning_rate=1e30)
    refused(cli("train", name, *resume), "sim.tar: event ", "the loss is nan at step 6")
    whole = Path("sim.tar").read_bytes()
    Path("sim.tar").write_bytes(whole[: len(whole) * 5 // 8])
    refused(cli("train", *resume), "sim.tar", "truncated", "event 2")
    assert Path("run/last.ckpt").read_bytes() == before


@pytest.mark.parametrize(
    ("room", "file"),
    [(10, "metrics.csv"), (20_000, "last.ckpt"), (20_000, "cache"), (10, "tensorboard")],
)
@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_full_disk_is_one_message_and_loses_no_checkpoint(ok, train, room, file):
    ok("simulate", config(), "-o", "sim.h5", "--events", 2)
    train(config(data__files=["sim.h5"]), "-o", "run")
    before, limits = Path("run/last.ckpt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    loop = {"steps": 20}
    if file == "tensorboard":
        loop |= {"loggers": ["tensorboard"], "checkpoint_every": 20}
    if file == "cache":
        Path("sim.h5").touch()
    room += Path("run/metrics.csv").stat().st_size
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError) as failure:  # which `main` prints, to exit with 2
            train_run(None, {"training": loop}, Path("run"), True, "cpu")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert failure.value.errno == errno.EFBIG and file in failure.value.filename
    assert Path("run/last.ckpt").read_bytes() == before
    assert not list(Path("run").rglob(".wirelap-*"))
    train("-o", "run", "--resume", "--steps", 5)
    assert logged("run", "step") == [1, 2, 3, 4, 5]


def test_frames_of_another_detector_are_refused(cli, ok, train):
    ok("simulate", "--map", "iceberg", "--ticks", 32, "--events", 2, "-o", "ice.h5")
    Path("forgot.toml").write_text('data.files = "ice.h5"\nmodel.width = 2\nmodel.depth = 0')
    why = ("ice.h5", "lacks 1,028 of their 1,280 channels", "`detector` is toy", "--no-check")
    refused(cli("train", "forgot.toml", "-o", "run"), *why)
    train("forgot.toml", "-o", "run", "--steps", 1, "--no-check")
    for command in (("evaluate", "run"), ("evaluate", "run", "ice.h5")):
        refused(cli(*command), *why)
    refused(cli("predict", "run", "ice.h5", "-o", "roi.h5"), *why)
    ok("predict", "run", "ice.h5", "-o", "roi.h5", "--no-check")


def test_frames_with_the_same_channels_on_other_wires_are_refused(cli, ok, train):
    cells = wl.build("iceberg")
    ids, simulator = cells.channel_ids.copy(), Simulator(cells, SimulationConfig(ticks=600))
    for plane in range(3):
        ids[cells.planes == plane] = np.roll(ids[cells.planes == plane], 70 * plane)
    frames = (simulator.event(ident, ["deposplat"]) for ident in range(2))
    both = ("loose_lf", "deposplat")
    write_frames(
        "wrong.h5",
        (replace(f, data=f.data[[0, 0]], channel_ids=ids, tags=both) for f in frames),
    )
    keys = {"detector": "iceberg", "model__kind": "unet", "data__inputs": "loose_lf"}
    why = ("wrong.h5", "detector iceberg", "do not fit the map", "--no-check")
    name = config(data__files=["wrong.h5"], data__crop=8, **keys)
    refused(cli("train", name, "-o", "run"), *why)
    train(name, "-o", "run", "--steps", 1, "--no-check")
    refused(cli("evaluate", "run", "wrong.h5"), *why)
    refused(cli("predict", "run", "wrong.h5", "-o", "roi.h5"), *why)


def test_a_window_outside_the_events_is_refused(cli, ok):
    ok("simulate", config(), "-o", "sim.h5", "--events", 2)
    name = config(data__files=["sim.h5"], data__ticks=[64, 128])
    refused(cli("train", name), "sim.h5", "64 to 128 (data.ticks) lie outside", "0 to 64")
    refused(cli("train", config(data__ticks=[64, 128])), "data.ticks = [64, 128] lies outside")


@pytest.mark.parametrize(
    ("key", "value", "file"),
    [
        ("data__files", "a.h5", "a.h5"),
        ("data__files", ["none.h5", "set/*.h5"], "set/a.h5"),
        ("data__files", "set/*-{plane}.h5", "set/a-2.h5"),
        ("simulation__deposits", "a.npz", "a.npz"),
        ("training__init", "a.zip", "a.zip"),
        ("detector", "a.h5", "a.h5"),
    ],
)
def test_simulate_overwrites_nothing_that_its_config_reads(cli, key, value, file):
    Path("set").mkdir()
    Path(file).write_text("precious")
    for options in ((), ("--map", "toy", "--deposits", "other.npz")):
        refused(
            cli("simulate", config(**{key: value}), "-o", file, *options), "overwrite the input"
        )
    assert Path(file).read_text() == "precious"


def test_bad_input_gets_one_message(cli):
    refused(cli("train", "nothing.toml"), "nothing.toml: no such file or preset")
    refused(cli("train", config(data__inputs=["wiener"])), "'wiener'", "loose_lf")
    refused(cli("train", config(), "--steps", 0), "training.steps")
    refused(cli("train", config(), "--model", "crossplane"), "did you mean 'cross-plane'")
    refused(cli("evaluate", ".", "--truth", "a.h5"), "one --truth for each")
    refused(cli("evaluate", "."), "last.ckpt: no such file")
    refused(cli("simulate", "-o", "sim.png"), "sim.png", ".h5")
    Path("d.npz").touch()
    refused(cli("simulate", "--deposits", "d.npz", "-o", "d.npz"), "overwrite the input")


def test_the_cell_conv_network_trains_and_exports(ok, train):
    train(config(model__kind="cell-conv", model__hidden=8, model__coarsen=2), "-o", "run")
    ok("export", "run", "-o", "net.ts")
    network, frame = load_run("run").network, torch.randn(1, 2, 64, 20)
    assert network.across.out.in_features == 8 and network.across.channels == 32
    torch.testing.assert_close(
        torch.jit._serialization.load("net.ts")(frame), network(frame).sigmoid()
    )
