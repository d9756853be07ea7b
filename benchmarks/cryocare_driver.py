"""Train real cryoCARE, keeping a model archive as it goes. Runs under cryoCARE's own Python.

The data module, network, optimiser and callbacks are cryoCARE's, set up as its scripts do. This
file adds a clock for the training steps alone, and the archives.
"""

import argparse
import json
import tarfile
import time
from pathlib import Path

import numpy as np
import tensorflow as tf
from cryocare.internals.CryoCARE import CryoCARE
from cryocare.internals.CryoCAREDataModule import CryoCARE_DataModule
from csbdeep.models import Config


class Recorder(tf.keras.callbacks.Callback):
    """After each epoch, archive the weights and note the validation loss."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.step_seconds = []
        self.epochs = []

    def on_train_batch_begin(self, batch, logs=None):
        self.began = time.perf_counter()

    def on_train_batch_end(self, batch, logs=None):
        self.step_seconds.append(time.perf_counter() - self.began)

    def on_epoch_end(self, epoch, logs=None):
        steps = len(self.step_seconds)
        weights = self.folder / "weights.h5"
        self.model.save_weights(str(weights))
        with tarfile.open(self.folder / f"{steps}.tar.gz", "w:gz") as archive:
            archive.add(weights, "model/weights_best.h5")
            archive.add(self.folder / "model/config.json", "model/config.json")
            archive.add(self.folder / "norm.json", "model/norm.json")
        self.epochs.append({"steps": steps, "validation_loss": logs["val_loss"]})
        record = {"seconds_per_step": np.median(self.step_seconds[1:]), "epochs": self.epochs}
        (self.folder / "record.json").write_text(json.dumps(record))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("even", "odd", "folder"):
        parser.add_argument(name, type=Path)
    for name in ("depth", "patch", "batch", "epochs"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--steps-per-epoch", type=int, default=200)
    parser.add_argument("--validation-batches", type=int, default=-1)
    args = parser.parse_args()

    np.random.seed(0)  # noqa: NPY002 - cryoCARE draws from the global generator
    tf.random.set_seed(0)
    args.folder.mkdir(parents=True, exist_ok=True)
    data = CryoCARE_DataModule()
    data.setup([str(args.odd)], [str(args.even)], 1200, sample_shape=[args.patch] * 3)
    # Its extraction and training are two programs, and the data pass between them on disk.
    data.save(args.folder)
    data.load(args.folder)
    norm = {"mean": float(data.train_dataset.mean), "std": float(data.train_dataset.std)}
    (args.folder / "norm.json").write_text(json.dumps(norm))
    config = Config(
        axes="ZYXC",
        train_loss="mse",
        train_epochs=args.epochs,
        train_steps_per_epoch=args.steps_per_epoch,
        train_batch_size=args.batch,
        unet_kern_size=3,
        unet_n_depth=args.depth,
        unet_n_first=16,
        train_tensorboard=False,
        train_learning_rate=4e-4,
    )
    model = CryoCARE(config, "model", basedir=args.folder)
    model.prepare_for_training()
    model.callbacks.append(Recorder(args.folder))
    validation = data.get_val_dataset().take(max(-1, args.validation_batches * args.batch))
    model.train(data.get_train_dataset(), validation)


if __name__ == "__main__":
    main()
