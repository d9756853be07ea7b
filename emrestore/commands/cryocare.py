"""`emrestore cryocare`: cryoCARE's three programs, from their own configurations."""

import shlex
import sys
from collections import Counter
from pathlib import Path
from typing import cast

from emrestore.bindings.cryocare import archive_of
from emrestore.bindings.cryocare_configs import Config
from emrestore.commands.denoise import denoise_pairs
from emrestore.commands.inputs import open_halves
from emrestore.commands.model_items import in_folder, only_train
from emrestore.commands.progress import log
from emrestore.commands.train import Training, input_files
from emrestore.contract.errors import Problems, UserError
from emrestore.contract.jobs import Outcome, Record, to_json
from emrestore.contract.options.cryocare import (
    CryocareExtractOptions,
    CryocarePredictOptions,
    CryocareScriptsOptions,
    CryocareTrainOptions,
)
from emrestore.contract.options.denoising import DenoiseOptions, TrainOptions
from emrestore.contract.options.training import CheckOptions
from emrestore.io.atomic import replacing, write_bytes

_TRAIN_DATA = "train_data.json"
_USUAL_EPOCHS, _USUAL_STEPS = 100, 200
_SCRIPTS = {"extract_train_data": "extract", "train": "train", "predict": "predict"}


def extract(options: CryocareExtractOptions, outcome: Outcome) -> None:
    """Check the halves and write a list of them. Training reads its patches as it goes."""
    config = Config(cast(Path, options.conf))
    pairs, path, problems = config.pairs(), Path(config.text("path"), _TRAIN_DATA), Problems()
    for pair in pairs:
        with problems.gather():
            open_halves(pair, CheckOptions())
    problems.raise_any()
    columns = zip(*(pair.files for pair in pairs))
    content = to_json(dict(zip(("even", "odd", "mask"), columns))).encode()
    _check_free(path, content, config.overwrite, '"overwrite": true')
    _not_used(config, "patch_shape", "num_slices", "split", "tilt_axis", "n_normalization_samples")
    write_bytes(path, content)
    log.info("Wrote %s, which lists %d tomogram(s).", path, len(pairs))
    outcome.items.append(Record(path.stem, "done", outputs={"train_data": str(path.absolute())}))


def train(options: CryocareTrainOptions, outcome: Outcome) -> None:
    """Train for the configuration's epochs times steps, and write PATH/MODEL_NAME.tar.gz."""
    config = Config(cast(Path, options.conf))
    listed = Path(config.text("train_data"), _TRAIN_DATA)
    if not listed.is_file():
        raise UserError(f"{listed} does not exist. Run emrestore cryocare extract first.")
    pairs, folder = Config(listed).pairs(), Path(config.text("path"), config.text("model_name"))
    epochs, steps = config.count("epochs"), config.count("steps_per_epoch")
    settings = TrainOptions(
        even=(pairs[0].even,),
        odd=(pairs[0].odd,),
        output=folder,
        overwrite=config.overwrite,
        preset=options.preset,
        steps=(epochs or _USUAL_EPOCHS) * (steps or _USUAL_STEPS) if epochs or steps else None,
        device=_device(config, options),
    )
    training, archive = Training(pairs, settings, in_folder(folder)), Path(f"{folder}.tar.gz")
    earlier = archive_of(training.model_path) if training.item.finished() else b""
    _check_free(archive, earlier, config.overwrite, '"overwrite": true')
    _not_used(
        config, "batch_size", "unet_kern_size", "unet_n_depth", "unet_n_first", "learning_rate"
    )
    only_train(training, input_files(pairs), outcome)
    write_bytes(archive, archive_of(training.model_path))
    log.info("Wrote %s. Only emrestore can predict with it.", archive)


def predict(options: CryocarePredictOptions, outcome: Outcome) -> None:
    """Denoise each pair into OUTPUT, under its even half's name."""
    config = Config(cast(Path, options.conf))
    pairs, folder = config.pairs(), Path(config.text("output"))
    if twice := [name for name, n in Counter(pair.even.name for pair in pairs).items() if n > 1]:
        raise UserError(f"{config.path} has two even halves named {twice[0]}, and so two results.")
    settings = DenoiseOptions(
        even=(pairs[0].even,),
        odd=(pairs[0].odd,),
        output=folder,
        overwrite=config.overwrite,
        model=Path(config.text("path")),
        device=_device(config, options),
    )
    denoise_pairs(pairs, [folder / pair.even.name for pair in pairs], settings, outcome)


def scripts(options: CryocareScriptsOptions, outcome: Outcome) -> None:
    """Write the three programs. They run this very installation."""
    paths = {name: options.destination / f"cryoCARE_{name}.py" for name in _SCRIPTS}
    start = f"#!/bin/sh\nexec {shlex.quote(sys.executable)} -I -m emrestore cryocare"
    texts = {paths[name]: f'{start} {step} "$@"\n'.encode() for name, step in _SCRIPTS.items()}
    for path, content in texts.items():
        _check_free(path, content, options.overwrite, "--overwrite")
    for path, content in texts.items():
        with replacing(path) as temporary:
            temporary.write_bytes(content)
            temporary.chmod(0o755)
    log.info(
        "In RELION's denoise job, give %s as cryoCARE's folder.", options.destination.absolute()
    )
    outputs = {name: str(path.absolute()) for name, path in paths.items()}
    outcome.items.append(Record("scripts", "done", outputs=outputs))


def _check_free(path: Path, content: bytes, overwrite: bool, switch: str) -> None:
    if path.exists() and not overwrite and path.read_bytes() != content:
        raise UserError(f"{path} exists. Add {switch} to replace it, or choose another place.")


def _not_used(config: Config, *keys: str) -> None:
    if present := config.present(*keys):
        log.info("emrestore chooses these itself: %s.", ", ".join(present))


def _device(config: Config, options: CryocarePredictOptions) -> str:
    """Follow `gpu_id`. As for cryoCARE, it only chooses among the GPUs that there are."""
    if options.device != "auto" or config.gpu is None:
        return options.device
    import torch

    if not torch.cuda.is_available():
        log.warning("%s has a gpu_id, but torch sees no GPU. Running on the CPU.", config.path)
    return f"cuda:{config.gpu}" if torch.cuda.is_available() else "cpu"
