"""`emrestore doctor`."""

import platform
import sys
from importlib.metadata import version

from emrestore import __version__
from emrestore.commands.inputs import check_model_file, load_model
from emrestore.commands.progress import tell
from emrestore.contract.errors import UserError
from emrestore.contract.jobs import Outcome, Record
from emrestore.contract.options.simulation import DoctorOptions
from emrestore.contract.plots import snr_text

_LIBRARIES = ("torch", "numpy", "scipy", "mrcfile", "safetensors", "matplotlib", "h5py")


def run(options: DoctorOptions, outcome: Outcome) -> None:
    """Report versions and devices, test the chosen device, and describe a model if given one."""
    if options.model:
        check_model_file(options.model)
    tell(f"emrestore {__version__}, on Python {platform.python_version()} ({sys.executable})")
    try:
        tell(", ".join(f"{name} {version(name)}" for name in _LIBRARIES))
        import torch

        from emrestore.commands.session import describe_model
        from emrestore.learning import devices
    except ImportError as error:
        raise UserError(f"The engine is not whole: {error}. Install it again.") from error

    found = [torch.device("cpu"), *map(torch.device, range(torch.cuda.device_count()))]
    tell(f"Devices: {', '.join(map(devices.describe_device, found))}")
    tell(f"CUDA build: {torch.version.cuda or 'none'}")
    for device in map(devices.choose_device, options.devices):
        devices.self_test(device)
        precision = str(devices.training_dtype(device)).removeprefix("torch.")
        tell(f"A convolution ran forward and backward on {device}, which trains in {precision}.")
    if options.model:
        figures = describe_model(load_model(options.model))
        outputs = {"model": str(options.model.absolute())}
        outcome.model = Record(options.model.name, "done", outputs=outputs, figures=figures)
        for name, value in figures.items():
            if name not in ("curve", "snr"):
                tell(f"{name}: {value}")
        tell(snr_text(figures))
