"""Apply the `bm3d` package, under its own Python, to the `image` and noise `kernel` in an .npz."""

import sys

import bm3d
import numpy as np

with np.load(sys.argv[1]) as given:
    image, kernel = given["image"], given["kernel"]
profile = bm3d.BM3DProfile()
profile.num_threads = 1
spectrum = np.abs(np.fft.fft2(kernel, image.shape)) ** 2 * image.size
np.savez(
    sys.argv[1], result=bm3d.bm3d(image, kernel.item() if kernel.size == 1 else spectrum, profile)
)
