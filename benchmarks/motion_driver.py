"""Runs in torch-motion-correction's Python: aligns a movie with each of some settings."""

import json
import sys
import time

import numpy as np
import torch
from torch_motion_correction import correct_motion_fast, estimate_global_motion
from torch_motion_correction.types import FourierFilterConfig


def main(path, pixel_size, settings, repeats):
    frames, results = torch.from_numpy(np.load(path).astype(np.float32)), []
    for b_factor, *band_angstrom, downsampling in settings:
        config, estimates, wholes = FourierFilterConfig(b_factor, tuple(band_angstrom)), [], []
        for _ in range(max(1, repeats)):
            began = time.perf_counter()
            field = estimate_global_motion(
                frames, pixel_size, fourier_filter=config, downsample_factor=downsampling
            )
            estimates.append(time.perf_counter() - began)
            drift = field.data[:, :, 0, 0].T / pixel_size
            if repeats:
                field.data /= pixel_size  # The correction takes pixels.
                moved = correct_motion_fast(frames, field)
                _ = moved[0::2].sum(0), moved[1::2].sum(0)
            wholes.append(time.perf_counter() - began)
        times = {"align_seconds": min(estimates), "with_sums_seconds": min(wholes)}
        results.append({"drift": (drift - drift.mean(0)).tolist(), **times})
    print(json.dumps(results))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
