import signal

import pytest
from helpers import scene
from hypothesis import settings

import emrestore
from emrestore.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
# A shell starts its background jobs with Ctrl-C ignored, and some tests need it to work.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def model():
    pair = scene((64, 128, 128), seed=50)
    settings = {"steps": 400, "patch": 24, "device": "cpu", "voxel_size_angstrom": 14.0}
    return emrestore.train_arrays(pair.even, pair.odd, from_scratch=True, **settings)


@pytest.fixture(scope="session")
def model_path(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    emrestore.save_model(model, path)
    return path


@pytest.fixture
def run(capsys):
    """Run a command line, with keywords as flags. Gives the exit code and all that it printed."""

    def run(*words, **options):
        words = [str(word) for word in words]
        for name, value in options.items():
            values = value if isinstance(value, list) else [value] * (value is not True)
            words += ["--" + name.replace("_", "-"), *map(str, values)]
        code = main(words)
        return code, "".join(capsys.readouterr())

    return run
