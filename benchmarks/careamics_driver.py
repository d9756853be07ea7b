"""Train or apply real CAREamics' Noise2Void. Runs under CAREamics' own Python.

The data module, network, masking and optimiser are CAREamics'. This file adds a clock for the
training steps alone, a rate that falls to zero as the time runs out, and the settings that make it
fastest on a processor with bfloat16.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import tifffile
import torch
from careamics import CAREamist
from careamics.config import create_advanced_n2v_config
from lightning.pytorch.callbacks import Callback


class Clock(Callback):
    """Ends training after so many seconds of processor time."""

    def __init__(self, seconds, rate):
        self.seconds, self.rate, self.steps = seconds, rate, 0

    def on_train_start(self, *_):
        self.began = time.process_time()

    def on_train_batch_start(self, trainer, *_):
        left = 1 - (time.process_time() - self.began) / self.seconds
        for group in trainer.optimizers[0].param_groups:
            group["lr"] = self.rate * max(0, min(1, left / 0.7))
        self.steps += 1
        trainer.should_stop = left <= 0


def channels_last(careamist):
    careamist.model.model.to(memory_format=torch.channels_last)
    return careamist


def train(args):
    config = create_advanced_n2v_config(
        experiment_name="n2v",
        data_type="array",
        axes="SYX",
        patch_size=[64, 64],
        batch_size=args.batch,
        num_epochs=10_000,
        n_val_patches=64,
        use_n2v2=args.n2v2,
        roi_size=5,
        masked_pixel_percentage=args.masked_percent,
        optimizer_params={"lr": args.rate},
        num_workers=0,
        trainer_params={"precision": "bf16-mixed"},
        seed=1,
    )
    clock = Clock(args.seconds, args.rate)
    careamist = CAREamist(
        config, work_dir=args.folder, callbacks=[clock], enable_progress_bar=False
    )
    channels_last(careamist).train(train_data=np.load(args.images))
    careamist.trainer.save_checkpoint(args.folder / "final.ckpt")
    record = {"steps": clock.steps, "batch": args.batch, "n2v2": args.n2v2}
    (args.folder / "record.json").write_text(json.dumps(record))
    if args.score:
        careamist.trainer.should_stop = False
        restored = {}
        for name, image in np.load(args.score).items():
            padded = np.pad(image, [(0, -side % 4) for side in image.shape], mode="reflect")
            result = careamist.predict(padded, axes="YX")[0][0].squeeze()
            restored[name] = result[: image.shape[0], : image.shape[1]]
        np.savez(args.folder / "restored.npz", **restored)


def predict(args):
    careamist = CAREamist(
        checkpoint_path=args.folder / "final.ckpt", work_dir=args.folder, enable_progress_bar=False
    )
    results, _ = channels_last(careamist).predict(
        tifffile.imread(args.images), axes="YX", tile_size=(args.tile, args.tile), num_workers=0
    )
    tifffile.imwrite(args.folder / "predicted.tif", results[0].squeeze())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["train", "predict"])
    parser.add_argument("images", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--score", type=Path, help="noisy images to restore after training")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rate", type=float, default=1e-3)
    parser.add_argument("--masked-percent", type=float, default=3.0)
    parser.add_argument("--n2v2", action="store_true")
    parser.add_argument("--tile", type=int, default=512)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    {"train": train, "predict": predict}[args.action](args)


if __name__ == "__main__":
    main()
