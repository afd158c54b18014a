"""The workbench installed outside its checkout. It borrows this environment's other packages."""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import workbench
from workbench.core.catalogue import catalogue

CHECKOUT = Path(__file__).parents[2]
PIP_OPTIONS = ("--quiet", "--no-deps", "--no-index", "--no-build-isolation")


def call(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files_in(folder):
    return {path.relative_to(folder): path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def install(origin, folder):
    source, environment = folder / "source", folder / "an env é"
    for name in ("workbench", "notebooks", "datasets"):
        shutil.copytree(CHECKOUT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(CHECKOUT / name, source)
    (source / "notebooks/.ipynb_checkpoints").mkdir(exist_ok=True)
    (source / "notebooks/.ipynb_checkpoints/start-checkpoint.ipynb").touch()
    if origin == "wheel":
        call(sys.executable, "-m", "pip", "wheel", *PIP_OPTIONS, "--wheel-dir", folder, source)
        (target,) = folder.glob("mlsys_workbench-*.whl")
    else:
        git = ("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false")
        for arguments in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            call(*git, *arguments, cwd=source)
        target = f"git+{source.as_uri()}"

    venv.create(environment, symlinks=True)
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(path for path in sys.path if path.endswith("-packages")))
    for name in ("share", "etc"):
        (environment / name).symlink_to(Path(sys.prefix, name))
    call(environment / "bin/python", "-m", "pip", "install", *PIP_OPTIONS, "--ignore-installed", target)
    shutil.rmtree(source)
    return environment / "bin/workbench", packages / "workbench"


@pytest.mark.parametrize(
    ("origin", "runs_a_study"),
    [("wheel", False), *(pytest.param(origin, True, marks=pytest.mark.slow) for origin in ("wheel", "git"))],
)
def test_an_install_works_from_any_folder_and_stays_as_installed(tmp_path, start_lab, origin, runs_a_study):
    command, package = install(origin, tmp_path)
    installed = files_in(package)
    for name in ("notebooks", "datasets"):
        shipped = {path.name for path in (CHECKOUT / name).glob("[!.]*") if path.is_file()}
        assert {str(path) for path in files_in(package / name)} == shipped

    folder = tmp_path / "mes études"
    folder.mkdir()
    assert len(call(command, "data", "list", cwd=folder).splitlines()) == 1 + len(catalogue())
    assert "gnn: SENSEi" in call(command, "list", cwd=folder)
    if runs_a_study:  # which first compiles its kernels
        assert "== headline" in call(command, "run", "start", "--scale", "smoke", cwd=folder)
        (run,) = (folder / "results/runs/start").iterdir()
        assert workbench.load_run(run).tables["advice"].fits.any()
        call(command, "report", cwd=folder)
        assert "workbench.optimize" in (folder / "results/runs/report.html").read_text(encoding="utf-8")
        assert start_lab(folder, [command])["token"]
        assert (folder / "notebooks/gnn.ipynb").read_bytes() == (
            CHECKOUT / "notebooks/gnn.ipynb"
        ).read_bytes()
    assert files_in(package) == installed
