import errno
import signal
import subprocess
import sys
from contextlib import contextmanager

import h5py
import numpy as np
import pytest

import wirelap as wl
from wirelap.files import replacing
from wirelap.hdf5 import create_hdf5, open_hdf5


@pytest.fixture
def full_disk():
    """Within `with full_disk(room):`, no file can grow past that many bytes."""
    resource = pytest.importorskip("resource")

    @contextmanager
    def limited(room):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return limited


@pytest.mark.parametrize("name", ["map.h5", "map.json", "map.json.bz2", "map.pt"])
def test_build_on_a_full_disk_keeps_the_old_file(name, cli, full_disk, tmp_path):
    (path := tmp_path / name).write_text("old")
    for room in (0, 700, 3000):
        with full_disk(room):
            run = cli("build", "toy", "-o", path)
        assert (run.returncode, run.stderr) == (2, f"wirelap: {path}: File too large\n")
        assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_hdf5_survives_a_disk_that_fills_at_any_point(full_disk, tmp_path):
    def write(events):
        with replacing(path) as draft, create_hdf5(draft) as file:
            for event in events:
                group = file.create_group(str(event))
                group["small"] = np.arange(10)
                group.create_dataset("packed", data=np.arange(3000), compression="gzip")

    path = tmp_path / "events.h5"
    write(range(3))
    for room in [*range(0, path.stat().st_size, 997), path.stat().st_size - 1]:
        with full_disk(room), pytest.raises(OSError) as failure:
            write(range(3))
        assert (failure.value.errno, failure.value.filename) == (errno.EFBIG, str(path))
    with full_disk(10_000), pytest.raises(OSError):
        write(events := iter(range(1000)))
    assert next(events) < 10
    with open_hdf5(path) as file:
        assert file["2/packed"][-1] == 2999


def test_an_error_of_the_input_is_not_blamed_on_the_output(tmp_path):
    with pytest.raises(FileNotFoundError, match="input"), replacing(tmp_path / "out"):
        (tmp_path / "input").read_text()


def test_sigterm_deletes_the_drafts_of_its_own_process_only(tmp_path):
    code = """if True:
        import os, signal
        from wirelap.files import replacing
        with replacing("out") as draft:
            draft.write_text("new")
            if not os.fork():
                signal.raise_signal(signal.SIGTERM)
            os.wait()
            print(draft.read_text(), flush=True)
            signal.raise_signal(signal.SIGTERM)
    """
    (tmp_path / "out").write_text("old")
    run = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert (run.returncode, run.stdout) == (-signal.SIGTERM, b"new\n")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out": "old"}


def test_sigterm_deletes_a_scratch_folder_and_other_threads_drafts(tmp_path):
    code = """if True:
        import signal, threading, time
        from pathlib import Path
        from wirelap.files import replacing, scratch_folder
        def write():
            with replacing("out"):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
                time.sleep(60)
        with scratch_folder(Path()):
            (thread := threading.Thread(target=write)).start()
            thread.join()
    """
    run = subprocess.run([sys.executable, "-c", code], cwd=tmp_path)
    assert run.returncode == -signal.SIGTERM and not list(tmp_path.iterdir())


@pytest.mark.parametrize("handler", [signal.SIG_DFL, print])
def test_the_programs_sigterm_handler_stays(handler, tmp_path):
    before = signal.signal(signal.SIGTERM, handler)
    with replacing(tmp_path / "out") as draft:
        draft.touch()
    assert signal.signal(signal.SIGTERM, before) == handler


def test_a_locked_map_is_not_called_damaged(tmp_path):
    fcntl = pytest.importorskip("fcntl")
    wl.build("toy").save(path := tmp_path / "map.h5")
    with path.open("rb") as writer:
        fcntl.flock(writer, fcntl.LOCK_EX)
        with pytest.raises(wl.InputError, match=r"map.h5: HDF5 cannot lock .* another program"):
            wl.load(path)


def test_a_file_system_without_locks_is_named(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "Unable to open file (unable to lock file, errno = 37)")

    monkeypatch.setattr(h5py, "File", refuse)
    with pytest.raises(wl.InputError, match="HDF5_USE_FILE_LOCKING=FALSE"):
        open_hdf5("frames.h5")
