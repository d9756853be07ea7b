"""Real installations into fresh environments, outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
import sandbox

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
MANAGER = shutil.which("micromamba") or shutil.which("conda")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), text=True, capture_output=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The committed tree, in a folder named as `installp --devel` needs."""
    folder = tmp_path_factory.mktemp("source") / "scipion-em-emrestore"
    run("git", "clone", "--quiet", sandbox.ROOT, folder)
    return folder


class Site:
    """A Scipion of its own. It borrows this one's libraries, but not its emrestore."""

    def __init__(self, folder, activation):
        self.folder, self.python = folder, folder / "scipion/bin/python"
        run(sys.executable, "-m", "venv", folder / "scipion")
        (packages,) = folder.glob("scipion/lib/*/site-packages")
        borrowed = next(path for path in sys.path if path.endswith("site-packages"))
        for name in set(os.listdir(borrowed)) - set(os.listdir(packages)):
            if not name.startswith(("pip", "setuptools")) and "emrestore" not in name:
                (packages / name).symlink_to(f"{borrowed}/{name}")
        self.environment = {
            **os.environ,
            **sandbox.environment(folder / "home", self.python),
            "CONDA_ACTIVATION_CMD": activation,
            "PIP_CONSTRAINT": str(sandbox.ROOT / "constraints.txt"),
        }
        del self.environment["EMRESTORE_PYTHON"]
        self.engine = folder / "home/software/em"

    def scipion(self, *words):
        return run(self.python, "-m", "scipion", *words, env=self.environment, cwd=self.folder)

    def problems(self):
        script = "import pwem, emrestore_plugin as p; pwem.Domain.getProtocols(); "
        script += "print(p.Plugin.validateInstallation())"
        return run(self.python, "-c", script, env=self.environment, cwd=self.folder)

    def engine_package(self):
        (python,) = self.engine.glob("emrestore-*/env/bin/python")
        return run(python, "-I", "-c", "import emrestore; print(emrestore.__path__[0])").strip()


def hook(manager):
    words = "shell hook -s posix" if manager.endswith("micromamba") else "shell.bash hook"
    return f'eval "$({manager} {words})"'


def test_from_a_wheel_and_then_a_workflow(clone, halves, tmp_path):
    site = Site(tmp_path, hook(MANAGER))
    run(site.python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, clone)
    (wheel,) = tmp_path.glob("*.whl")
    site.scipion("pip", "install", f"{wheel}[scipion]")
    assert "is not installed" in site.problems()
    assert "forward and backward" in site.scipion("installb", "emrestore")
    package = site.engine_package()
    with zipfile.ZipFile(wheel) as built:
        for name in (name for name in built.namelist() if name.endswith(".py")):
            assert built.read(name) == (site.engine / package / ".." / name).read_bytes()

    (tmp_path / "halves").symlink_to(halves)
    script = clone / "docs/examples/headless_project.py"
    output = site.scipion("python", script, "headless", "halves", "halves", "--train-seconds", 2)
    assert "3 tomogram(s) denoised" in output

    (changed,) = tmp_path.glob("scipion/lib/*/site-packages/emrestore/cli.py")
    changed.write_text(changed.read_text() + "# newer\n")
    assert "another version of the plugin" in site.problems()
    site.scipion("installb", "emrestore")
    assert (site.engine / package / "cli.py").read_text().endswith("# newer\n")


def test_from_a_git_url_with_conda(clone, tmp_path):
    conda = shutil.which("conda") or str(tmp_path / "conda/bin/conda")
    if not os.path.exists(conda):
        run(
            MANAGER,
            "create",
            "-y",
            "-p",
            tmp_path / "conda",
            "--override-channels",
            "-c",
            "conda-forge",
            "conda",
        )
    site = Site(tmp_path, hook(conda))
    site.scipion("pip", "install", f"git+file://{clone}")
    assert "forward and backward" in site.scipion("installb", "emrestore")
    assert "[]" in site.problems()
    assert site.engine_package().startswith(str(site.engine))


def test_installp_devel_shares_the_checkout(clone, tmp_path):
    site = Site(tmp_path, hook(MANAGER))
    assert "forward and backward" in site.scipion("installp", "-p", clone, "--devel")
    assert "[]" in site.problems()
    assert site.engine_package() == str(clone / "emrestore")


def test_a_checkout_whose_links_became_files_is_refused(tmp_path):
    run("git", "clone", "--quiet", "-c", "core.symlinks=false", sandbox.ROOT, tmp_path / "flat")
    command = [sys.executable, "setup.py", "--version"]
    done = subprocess.run(command, cwd=tmp_path / "flat", capture_output=True, text=True)
    assert done.returncode
    assert "must be a symbolic link" in done.stderr
