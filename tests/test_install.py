"""wirelap as users install it: from a wheel, from git, and where nothing can be written."""

import os
import shutil
import subprocess
import sys
import sysconfig
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

pytestmark = pytest.mark.long

ROOT = Path(__file__).parent.parent
NOBODY = 65534
WHERE = "import wirelap; print(wirelap.__path__[0])"
PNG = b"\x89PNG"
# These would lead Python to the checkout, or a library to a cache that is writable.
REDIRECTS = ("PYTHONPATH", "NUMBA_CACHE_DIR", "MPLCONFIGDIR", "XDG_CACHE_HOME", "XDG_CONFIG_HOME")


def run(*command, cwd, user=None, **variables):
    environment = {k: v for k, v in os.environ.items() if k not in REDIRECTS} | variables
    identity = {} if user is None else {"user": user, "group": user, "extra_groups": []}
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, **identity
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=folder)
    return next(folder.glob("wirelap-*.whl"))


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return f"git+{ROOT.as_uri()}"


def presets(package):
    return {path.relative_to(package) for path in package.rglob("*.toml")}


def python_for(user):
    """This Python; or the system's of the same version, if this one lies in root's home."""
    system = f"/usr/bin/python{sysconfig.get_python_version()}"
    for program in (sys.executable, os.path.realpath(sys.executable), system):
        with suppress(OSError):
            run(program, "-V", cwd="/", user=user)
            return program
    pytest.skip(f"only root may run {sys.executable}")


@pytest.fixture
def folder():
    """Unlike `tmp_path`, it is open to other users, and its gigabytes are removed at once."""
    with TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name).resolve()


@pytest.mark.parametrize("source", [wheel, git_url])
def test_a_new_environment_runs_the_demo(folder, source):
    requirement, programs = source(folder), folder / "env" / "bin"
    run(sys.executable, "-m", "venv", "env", cwd=folder)
    constraints = ROOT / "constraints.txt"
    run(programs / "pip", "install", "--no-compile", "-c", constraints, requirement, cwd=folder)

    package = Path(run(programs / "python", "-c", WHERE, cwd=folder))
    assert package.is_relative_to(folder)
    assert (package / "py.typed").is_file()
    assert presets(package) == presets(ROOT / "wirelap")
    run(programs / "wirelap", "demo", "-o", "out", cwd=folder)
    assert (folder / "out" / "demo.png").read_bytes().startswith(PNG)


def test_a_read_only_install_and_home(folder):
    user = NOBODY if os.geteuid() == 0 else None
    site, home, out = folder / "site", folder / "home", folder / "out"
    shutil.copytree(
        ROOT / "wirelap", site / "wirelap", ignore=shutil.ignore_patterns("__pycache__")
    )
    home.mkdir()
    out.mkdir()
    out.chmod(0o777)
    locked = [home, site, *site.rglob("*")]
    for path in locked:
        path.chmod(0o555)

    libraries = os.pathsep.join([str(site), sysconfig.get_path("platlib")])
    python = partial(
        run, python_for(user), cwd=out, user=user, HOME=str(home), PYTHONPATH=libraries
    )
    assert Path(python("-c", WHERE)) == site / "wirelap"
    python("-m", "wirelap", "demo", "-o", ".")
    assert (out / "demo.png").read_bytes().startswith(PNG)
    assert {*home.rglob("*"), *site.rglob("*")} <= set(locked)
