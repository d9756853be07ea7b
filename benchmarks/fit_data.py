"""The thesis's protocol for MNIST and CT: its images, projections, back-projection and PSNR."""

import numpy as np
from scipy import ndimage, sparse
from skimage.transform import iradon, resize

MNIST_ANGLES = (np.arange(7) + 0.5) * 180 / 7
CT_ANGLES = (np.arange(33) + 0.5) * 180 / 33


def disc(side):
    steps = np.arange(side) - side // 2
    return np.hypot(steps[:, None], steps) <= side // 2


def mnist(data):
    """Give 55,000 training, 5,000 validation and the 10,000 test digits, and their mean and SD."""
    with np.load(data / "benchmarks/mnist.npz") as file:
        train, test = (file[f"{part}_images"][:, 1:, 1:] for part in ("train", "test"))
    train = train[np.random.RandomState(1612).permutation(len(train))]
    return standardised([part.clip(50, 255) for part in (train[:55_000], train[55_000:], test)])


def chest(data, side=111):
    """Give one patient's slices for training and the other's for testing."""
    with np.load(data / "ct/chest_ct_256.npz") as file:
        patients = [file[name].astype(np.float32) + 1024 for name in ("A0001", "A0002")]
    return standardised(
        [resize(part, (len(part), side, side), anti_aliasing=True) for part in patients]
    )


def standardised(parts):
    inside = disc(parts[0].shape[1])
    mean, sd = (float(measure(parts[0] * inside)) for measure in (np.mean, np.std))
    return [((part - np.float32(mean)) / np.float32(sd) * inside) for part in parts], (mean, sd)


def project(images, angles_deg):
    """Integrate along rays through a bilinear enlargement by 70/27, as the authors do.

    This shares nothing with emrestore's projector. Gives `(image, view, cell)`.
    """
    side = images.shape[1]
    fine = round(side * 70 / 27)
    zoom, turns = fine / side, np.deg2rad(angles_deg)[:, None, None]
    cell, along = (
        np.arange(side)[:, None] - side // 2,
        (np.arange(2 * fine) - fine + 0.5) / zoom / 2,
    )
    x, z = (
        cell * np.cos(turns) - along * np.sin(turns),
        cell * np.sin(turns) + along * np.cos(turns),
    )
    x, z = (place * zoom + (fine - 1) / 2 for place in (x, z))
    ray, matrix = np.indices(x.shape)[0] * side + np.indices(x.shape)[1], 0
    for row, column in ((np.floor(z) + a, np.floor(x) + b) for a in (0, 1) for b in (0, 1)):
        weight = (1 - np.abs(z - row)) * (1 - np.abs(x - column)) / zoom / 2
        inside = (np.minimum(row, column) >= 0) & (np.maximum(row, column) < fine)
        entries = weight[inside], (ray[inside], (row * fine + column)[inside].astype(int))
        matrix = matrix + sparse.csr_array(entries, shape=(len(turns) * side, fine**2))
    enlarging = sparse.csr_array(
        ndimage.zoom(np.eye(side), (zoom, 1), order=1, grid_mode=True, mode="nearest")
    )
    matrix = matrix @ sparse.kron(enlarging, enlarging)
    return (
        (matrix @ images.reshape(len(images), -1).T).T.reshape(len(images), -1, side).astype("f4")
    )


def back_project(sinograms, angles_deg):
    """scikit-image's FBP with the ramp filter. Its z runs the other way."""
    return np.array([iradon(sinogram.T, -angles_deg) for sinogram in sinograms])


def psnr(results, truths, level):
    """The authors' PSNR: in the original units, zero outside the circle, after a linear fit."""
    inside = disc(truths.shape[1])
    a, b = (
        ((v * level[1] + level[0]) * inside).reshape(len(v), -1).astype("f8")
        for v in (results, truths)
    )
    peak = np.ptp(b, axis=1)
    a, b = a - a.mean(1, keepdims=True), b - b.mean(1, keepdims=True)
    error = b - a * ((a * b).sum(1) / (a * a).sum(1))[:, None]
    return float(np.mean(10 * np.log10(peak**2 / np.mean(error**2, axis=1))))
