"""Apply the `bm3d` package, under its own Python, to the `image` and noise `kernel` in an .npz."""

import sys

import bm3d
import numpy as np

# bm4d still calls it by the name that numpy 2.4 dropped.
np.trapz = np.trapezoid  # noqa: NPY201
with np.load(sys.argv[1]) as given:
    image, kernel = given["image"], given["kernel"]
profile = bm3d.BM3DProfile()
profile.num_threads = 1
spectrum = np.abs(np.fft.fft2(kernel, image.shape)) ** 2 * image.size
np.savez(
    sys.argv[1], result=bm3d.bm3d(image, kernel.item() if kernel.size == 1 else spectrum, profile)
)
