"""The commands as Python functions, on paths. Keywords are the command line's options."""

import os
from collections.abc import Sequence
from typing import Any

from emrestore.commands import run_command
from emrestore.contract.errors import UserError
from emrestore.contract.jobs import Outcome
from emrestore.contract.options import COMMANDS

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]
_WITH_ARRAYS = ("denoise", "train", "dewedge")


def denoise(
    even: Paths = (), odd: Paths = (), output: PathLike | None = None, **options: Any
) -> Outcome:
    """Train on halves or on `input=`, unless `model` is given, and denoise them.

    Raises `UserError` if any of them failed, once the others are done.
    """
    return _call("denoise", even=even, odd=odd, output=output, **options)


def train(
    even: Paths = (), odd: Paths = (), output: PathLike | None = None, **options: Any
) -> Outcome:
    """Train a model on halves or on `input=`, or fine-tune `model`."""
    return _call("train", even=even, odd=odd, output=output, **options)


def dewedge(
    even: Paths = (), odd: Paths = (), output: PathLike | None = None, **options: Any
) -> Outcome:
    """Do as `denoise` does for tomograms, and fill their missing wedge."""
    return _call("dewedge", even=even, odd=odd, output=output, **options)


def halves(input: Paths, output: PathLike, **options: Any) -> Outcome:
    """Make even and odd halves from movies or from tilt series."""
    return _call("halves", input=input, output=output, **options)


def reconstruct(input: Paths = (), output: PathLike | None = None, **options: Any) -> Outcome:
    """Reconstruct tomograms from tilt series or projects, or from `even` and `odd` stacks."""
    return _call("reconstruct", input=input, output=output, **options)


def export(input: Paths = (), output: PathLike | None = None, **options: Any) -> Outcome:
    """Write tilt series and their tomograms as IMOD projects, or as a RELION tomograms.star."""
    return _call("export", input=input, output=output, **options)


def fit_train(input: Paths = (), output: PathLike | None = None, **options: Any) -> Outcome:
    """Train a Fourier Image Transformer for some `angles`, or for `super_resolution`."""
    return _call("fit train", input=input, output=output, **options)


def fit_reconstruct(input: Paths = (), output: PathLike | None = None, **options: Any) -> Outcome:
    """Reconstruct tomograms with a `model` from `fit_train`."""
    return _call("fit reconstruct", input=input, output=output, **options)


def fit_upsample(input: Paths, output: PathLike, **options: Any) -> Outcome:
    """Enlarge images, with the detail that a `model` from `fit_train` infers."""
    return _call("fit upsample", input=input, output=output, **options)


def psf(input: Paths, output: PathLike, **options: Any) -> Outcome:
    """Measure the blur and the noise of SEM images."""
    return _call("psf", input=input, output=output, **options)


def deconvolve(input: Paths, output: PathLike, **options: Any) -> Outcome:
    """Remove the blur and the noise of SEM images."""
    return _call("deconvolve", input=input, output=output, **options)


def segment(input: Paths, output: PathLike, **options: Any) -> Outcome:
    """Learn from `labels`, or apply a `model`, and write masks and the positions of particles."""
    return _call("segment", input=input, output=output, **options)


def filter(input: Paths, output: PathLike, **options: Any) -> Outcome:  # noqa: A001
    """Apply anisotropic diffusion, a Gaussian or a median."""
    return _call("filter", input=input, output=output, **options)


def score(input: Paths, output: PathLike | None = None, **options: Any) -> Outcome:
    """Compare images or volumes with a `reference`, or masks and particles with `labels`."""
    return _call("score", input=input, output=output, **options)


def simulate(output: PathLike, **options: Any) -> Outcome:
    """Simulate a cell's half tomograms or movies, or the scans of an SEM, with their truth."""
    return _call("simulate", output=output, **options)


def _call(command: str, **options: Any) -> Outcome:
    if hasattr(options.get("input"), "__array__") and command in ("denoise", "train"):
        raise UserError(
            f"emrestore.{command} takes paths. For arrays, call denoise_image or train_images."
        )
    if hasattr(options.get("input"), "__array__") and command in ("segment", "filter"):
        raise UserError(f"emrestore.{command} takes paths. For arrays, call {command}_image.")
    if hasattr(options.get("even"), "__array__"):
        other = f" For arrays, call {command}_arrays." * (command in _WITH_ARRAYS)
        raise UserError(f"emrestore.{command} takes paths.{other}")
    outcome = run_command(command, COMMANDS[command].from_mapping(options))
    if outcome.problems:
        raise UserError("\n".join(outcome.problems))
    return outcome
