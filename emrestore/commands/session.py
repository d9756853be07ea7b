"""A training session: the survey, the steps, the progress log and checkpoints."""

import contextlib
import json
import statistics
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from emrestore import __version__
from emrestore.commands.context import current
from emrestore.commands.inputs import Halves
from emrestore.commands.progress import Meter, log
from emrestore.commands.restoring import check_model, snr_figures
from emrestore.commands.signals import held_signals
from emrestore.contract.checks import check_voxel_sizes
from emrestore.contract.errors import RANK_LOST, Problems, UserError
from emrestore.contract.imaging import range_text
from emrestore.contract.jobs import to_json
from emrestore.contract.options.base import DeviceOptions, Options
from emrestore.contract.options.training import CheckOptions, StartOptions, TrainingOptions
from emrestore.contract.plots import snr_text
from emrestore.io.atomic import write_bytes
from emrestore.io.models import START, read_model, read_tensors, write_tensors
from emrestore.learning.devices import choose_device, describe_device
from emrestore.learning.methods.cryocare import choose_method
from emrestore.learning.methods.wedge import WedgeFilling
from emrestore.learning.model import Model
from emrestore.learning.networks.subvoxel import SubvoxelNet
from emrestore.learning.pairs import HalfPair, tilt_axis
from emrestore.learning.prediction import Predictor
from emrestore.learning.training import Budget, Diverged, Method, Point, Trainer

_FIRST_CHECKPOINT_SECONDS, _CHECKPOINT_SECONDS = 2.0, 10.0
_TOMOGRAMS_FOR_SNR = 4
_ANOTHER_TRY = "Another --seed or a larger --batch may help."


@dataclass(frozen=True)
class SessionFiles:
    """Where a session logs and checkpoints. Only a run with equal `sources` resumes from it."""

    log: Path
    checkpoint: Path
    sources: dict[str, Any]
    #: False for the ranks after the first, which only read the checkpoint.
    writes: bool = True

    def resume(self, trainer: Trainer) -> None:
        """Take up the checkpoint if it is this run's, and cut the log back to it."""
        if self.checkpoint.exists():
            tensors, header = dict[str, torch.Tensor](), dict[str, Any]()
            with contextlib.suppress(UserError):
                tensors, header = read_tensors(self.checkpoint)
            if header.get("run") == self._identity(trainer):
                trainer.resume(tensors, header)
                log.info("Resuming from step %d.", trainer.step)
            else:
                cause = "from other inputs or options" if header else "damaged"
                log.info("%s is %s. Starting afresh.", self.checkpoint, cause)
        if self.writes:
            write_bytes(self.log, "".join(map(_log_line, trainer.curve)).encode())

    def save(self, trainer: Trainer) -> None:
        """Write a checkpoint."""
        tensors, values = trainer.state()
        write_tensors(self.checkpoint, tensors, values | {"run": self._identity(trainer)})

    def append(self, point: Point) -> None:
        """Add a point of the loss curve to the log."""
        try:
            with self.log.open("a") as file:
                file.write(_log_line(point))
        except OSError as error:
            raise UserError(f"{self.log} cannot be written: {error.strerror}.") from error

    def _identity(self, trainer: Trainer) -> str:
        return to_json([self.sources, trainer.device.type, __version__])


def _log_line(point: Point) -> str:
    return json.dumps(point._asdict()) + "\n"


def train_model(
    inputs: Sequence[Halves], options: Options, start: Model | None, files: SessionFiles | None
) -> tuple[Model, dict[str, Any]]:
    """Survey the halves and train. Gives the model, and the figures for its record."""
    device, checks = choose_device(options.only(DeviceOptions).device), options.only(CheckOptions)
    if start:
        check_model(start, inputs[0].imaging, is_start=True)
    sizes = {halves.names[0]: halves.voxel_size_angstrom for halves in inputs}
    start_size = start.info.voxel_size_angstrom if start else None
    check_voxel_sizes(sizes | {"the model": start_size}, checks)
    pairs = _survey_all(inputs, checks)

    fills = inputs[0].imaging.tilt_range_deg is not None
    recipe, settings = WedgeFilling if fills else choose_method, options.only(TrainingOptions)
    is_new_default = not start and settings.preset == "default"
    is_pretrained = is_new_default and not options.only(StartOptions).from_scratch
    method = recipe(pairs, settings, device, _pretrained(pairs) if is_pretrained else start)
    what = "to fill the wedge" if fills else f"the {method.options.preset} preset"
    what += " from pretrained weights" * is_pretrained
    log.info(
        "Training %s on %s, with %d tomogram%s.",
        *(what, describe_device(device), len(pairs), "s" * (len(pairs) > 1)),
    )
    trainer = run_training(method, method.budget(), device, files)
    known = [size for size in sizes.values() if size]
    model = method.model(trainer.curve, statistics.median(known) if known else start_size)

    sample = pairs[:: -(-len(pairs) // _TOMOGRAMS_FOR_SNR)]
    quality = snr_figures([Predictor(model, pair, device, None) for pair in sample])
    used = model.info.options | ({"from_scratch": not is_pretrained} if is_new_default else {})
    model = Model(model.network, replace(model.info, snr=quality["snr"], options=used))
    figures = training_figures(model, trainer) | quality | {"tomograms": len(pairs)}
    if wedge := model.info.wedge:
        ranges = dict.fromkeys(map(range_text, wedge["tilt_ranges_deg"]))
        figures["summary"] = f"The model infers the wedge outside {', '.join(ranges)}"
        figures["summary"] += ", and corrects the CTF" * wedge["corrects_ctf"]
    summary = figures.get("summary") or snr_text(figures)
    log.info("Trained %d steps in %.0f s. %s.", trainer.step, trainer.seconds, summary)
    return model, figures


def _pretrained(pairs: Sequence[HalfPair]) -> Model:
    model = read_model(START)
    assert isinstance(model.network, SubvoxelNet)
    if all(tilt_axis(pair.shape) == 0 for pair in pairs):
        model.network.swap_z_and_y()
    return model


def _survey_all(inputs: Sequence[Halves], checks: CheckOptions) -> list[HalfPair]:
    problems, pairs = Problems(), []
    with Meter("Checking the halves") as meter:
        for index, halves in enumerate(inputs):
            with problems.gather():
                pairs.append(halves.survey(checks))
            meter.update((index + 1) / len(inputs))
    problems.raise_any()
    return pairs


def run_training(
    method: Method, budget: Budget, device: torch.device, files: SessionFiles | None
) -> Trainer:
    """Train to the end of the budget, with a meter, a log and checkpoints.

    Whatever ends it early, short of SIGKILL, leaves a checkpoint of the last whole step.
    """
    team = current().team
    trainer = Trainer(method, budget, device, team)
    if files:
        files.resume(trainer)
    files = files if files and files.writes else None
    title = f"Training on {team.size} ranks" if team else f"Training on {device}"
    with Meter(title) as meter, held_signals() as signalled:
        try:
            _take_steps(trainer, meter, files, signalled)
        except Diverged as error:
            if not files:
                raise UserError(RANK_LOST if team else f"{error} {_ANOTHER_TRY}") from error
            trainer.step_back()
            files.save(trainer)
            kept = f"goes on from step {trainer.step}" if trainer.step else "starts again"
            raise UserError(
                f"{error} The same command {kept}, at half the learning rate. {_ANOTHER_TRY}"
            ) from error
    return trainer


def _take_steps(
    trainer: Trainer, meter: Meter, files: SessionFiles | None, signalled: list[int]
) -> None:
    checkpoint_due = time.monotonic() + _FIRST_CHECKPOINT_SECONDS
    try:
        for progress in trainer.run():
            meter.update(progress.fraction, f"step {progress.step}", progress.seconds_left)
            if files and progress.point:
                files.append(progress.point)
            if files and (signalled or progress.fraction == 1 or time.monotonic() > checkpoint_due):
                files.save(trainer)
                checkpoint_due = time.monotonic() + _CHECKPOINT_SECONDS
            if signalled:
                raise KeyboardInterrupt
    except (UserError, OSError) as error:
        if files and trainer.step and not isinstance(error, Diverged):
            with contextlib.suppress(UserError):
                files.save(trainer)
        raise


def training_figures(model: Model, trainer: Trainer) -> dict[str, Any]:
    """Give what the record of any training holds."""
    return describe_model(model) | {
        "device": describe_device(trainer.device),
        "ranks": current().ranks if current().team else 1,
        "rate_factor": trainer.rate_factor,
        "steps": trainer.step,
        "train_seconds": round(trainer.seconds, 2),
    }


def describe_model(model: Model) -> dict[str, Any]:
    """Give a model's header and size, for a record."""
    return asdict(model.info) | {"parameters": sum(p.numel() for p in model.network.parameters())}
