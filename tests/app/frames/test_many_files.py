import json
import os
import resource
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import wirelap as wl
from tests.app.frames.events import event
from tests.fuzzing import trials
from wirelap.data import write_frames

NAMES = ["a", "b.1", "b.2", "c", "d"]
PROJECT = ["project", "map.h5", "in/*", "-o", "out/{name}.h5"]


@pytest.fixture(autouse=True)
def inputs(folder, cells):
    for ident, name in enumerate(NAMES):
        write_frames(f"in/{name}.tar.gz", event(cells, ident))


def written():
    return sorted(path.name.removesuffix(".h5") for path in Path("out").glob("*"))


def test_each_file_gets_what_it_would_alone(cli):
    result = cli(*PROJECT, "in/a.tar.gz")
    assert (result.returncode, result.stderr, written()) == (0, "", NAMES)
    assert [line.split(":")[0] for line in result.stdout.splitlines()] == [
        f"out/{name}.h5" for name in NAMES
    ]
    cli("project", "map.h5", "in/b.2.tar.gz", "-o", "alone.h5")
    one, other = (next(wl.read_frames(path, "mp2_roi")) for path in ("out/b.2.h5", "alone.h5"))
    np.testing.assert_equal(vars(one), vars(other))


def test_a_bad_file_is_named_and_the_rest_go_on(cli):
    Path("in/b.1.tar.gz").write_bytes(Path("in/b.1.tar.gz").read_bytes()[:-50])
    result = cli(*PROJECT, "none/*.tar")
    assert result.returncode == 2 and written() == ["a", "b.2", "c", "d"]
    first, second, last = result.stderr.splitlines()
    assert first.startswith("wirelap: in/b.1.tar.gz: ") and "truncated" in first
    assert "none/*.tar: No such file" in second and last == "wirelap: 2 of 6 files failed"


def test_resume_skips_finished_outputs(cli, cells):
    Path("out").mkdir()
    write_frames("out/c.h5", [event(cells, 99)])
    finished = Path("out/c.h5").read_bytes()
    result = cli(*PROJECT, "--resume")
    assert (result.returncode, result.stderr) == (0, "Skipped 1 finished file\n")
    assert written() == NAMES and Path("out/c.h5").read_bytes() == finished
    assert cli(*PROJECT, "--resume").stdout == ""


@trials(3, 60)
@pytest.mark.parametrize("ending", ["h5", "npz", "tar.gz"])
def test_resume_makes_damaged_outputs_again(cli, ending, count):
    command = [*PROJECT[:-1], f"out/{{name}}.{ending}", "--resume"]
    assert cli(*command).returncode == 0
    path = Path(f"out/c.{ending}")
    whole, wanted = path.read_bytes(), next(wl.read_frames(path, "mp3_roi")).data
    cuts = [whole[:end] for end in np.random.default_rng(0).integers(len(whole), size=count)]
    for content in [b""] if ending == "tar.gz" else [b"", bytes(len(whole)), *cuts]:
        path.write_bytes(content)
        done = cli(*command)
        assert (
            done.stderr
            == f"{path}: it is damaged or truncated, and is made again\nSkipped 4 finished files\n"
        )
        np.testing.assert_array_equal(next(wl.read_frames(path, "mp3_roi")).data, wanted)


def test_check_reports_each_file_and_exits_with_the_worst(cli, cells):
    assert cli("check", "map.h5", "in/*").returncode == 0
    write_frames("in/c.tar.gz", replace(event(cells, 1), channel_ids=cells.channel_ids[::-1]))
    result = cli("check", "map.h5", "in/*", "--json")
    reports = [json.loads(line) for line in result.stdout.splitlines()]
    assert result.returncode == 1 and len(reports) == 5
    assert [report["file"] for report in reports if not report["fits"]] == ["in/c.tar.gz"]
    assert cli("check", "map.h5", "in/*", "none.tar").returncode == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("in/* -o out.h5", "5 files need an output each; put {name} in it"),
        ("in/a.tar.gz other/a.zip -o out/{name}.h5", "would both be written there"),
        ("in/a.tar.gz in/c.tar.gz -o in/{name}.tar.gz", "would overwrite the input"),
        ("in/* -o in/{name}.h5", "would match the inputs in/*"),
        ("in/**/*.gz -o in/x/y/{name}.tar.gz", "would match the inputs"),
        ("in/* -o out/{name}.h5 --device gpu", "--device gpu"),
    ],
)
def test_a_bad_plan_is_one_message_before_any_work(words, message, cli, tmp_path):
    before = set(tmp_path.rglob("*"))
    result = cli("project", "map.h5", *words.split())
    assert result.returncode == 2 and message in result.stderr and result.stderr.count("\n") == 1
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("rank", "fixed"),
    [
        ("RANK", {"WORLD_SIZE": "2", "LOCAL_RANK": "0"}),
        ("SLURM_PROCID", {"SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_NAME": "interactive"}),
    ],
)
def test_tasks_write_each_output_once_whenever_they_start(rank, fixed, cli, monkeypatch):
    lines = []
    for index in "10":
        for name, value in {rank: index, **fixed}.items():
            monkeypatch.setenv(name, value)
        lines += cli(*PROJECT, "--resume").stdout.splitlines()
        assert written() == (NAMES[1::2] if index == "1" else NAMES)
        # A script may hand each task a file of its own.
        cli("project", "map.h5", "in/a.tar.gz", "-o", f"own{index}.h5")
        assert Path(f"own{index}.h5").exists()
    assert len(lines) == len(NAMES)


def test_a_batch_script_does_all_the_files(cli, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setenv("SLURM_PROCID", "0")
    assert cli(*PROJECT).returncode == 0 and written() == NAMES


def test_no_room_on_the_disk_is_a_message(cli):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        result = cli("project", "map.h5", "in.tar.gz", "-o", "out/a.h5")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.returncode == 2 and "out/a.h5: File too large" in result.stderr
    assert written() == []


@pytest.mark.parametrize(
    "kill", [signal.SIGTERM, pytest.param(signal.SIGKILL, marks=pytest.mark.long)]
)
def test_a_killed_job_resumes(kill, cli):
    # Reading a pipe that nobody writes to holds the job at its fourth file.
    Path("in/c.tar.gz").rename("c.tar.gz")
    os.mkfifo("in/c.tar.gz")
    with subprocess.Popen([sys.executable, "-m", "wirelap", *PROJECT]) as job:
        while job.poll() is None and not (
            Path("out/a.h5").exists() and any(Path("out").glob(".*"))
        ):
            time.sleep(0.05)
        job.send_signal(kill)
    assert job.returncode == -kill and "d" not in written()
    assert kill == signal.SIGKILL or not any(Path("out").glob(".*"))
    Path("c.tar.gz").replace("in/c.tar.gz")
    result = cli(*PROJECT, "--resume")
    assert result.returncode == 0 and "out/a.h5" not in result.stdout
    assert all(next(wl.read_frames(f"out/{name}.h5", "mp3_roi")).data.any() for name in NAMES)


@pytest.mark.long
def test_under_torchrun_one_tasks_bad_file_does_not_stop_the_other(cells):
    for name in NAMES[::2]:
        Path(f"in/{name}.tar.gz").write_text("no frames")
    write_frames("in/c.tar.gz", (event(cells, ident) for ident in range(1500)))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [*torchrun, *local, "-m", "wirelap", *PROJECT], capture_output=True, text=True
    )
    assert result.returncode and "3 of 3 files failed" in result.stderr
    assert written() == ["b.1", "c"] and result.stdout.count("pixels in mp2_roi") == 2
