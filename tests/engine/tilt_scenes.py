"""Tilt series of Gaussian blobs, drawn from formulas and not by our projector."""

import numpy as np
from helpers import write
from scipy import ndimage
from scipy.spatial.transform import Rotation

ANGLES = np.linspace(-60, 60, 21)
# x, y and z from the centre, in raw pixels.
BLOBS = np.array([[-12.0, -20.0, 5.0], [9.0, 3.0, -7.0], [2.0, 17.0, 1.5]])
RAW_SHAPE = (64, 80)


def draw(places, shape=RAW_SHAPE, sigma=2.0):
    """Draw dark blobs at `(view, blob, 2)` columns and rows."""
    y, x = np.ogrid[: shape[0], : shape[1]]
    squared = (x - places[..., 0, None, None]) ** 2 + (y - places[..., 1, None, None]) ** 2
    return (100 - 30 * np.exp(-squared / (2 * sigma**2)).sum(1)).astype(np.float32)


def raw_places(turn_deg, shifts, angles=ANGLES, x_tilt_deg=0.0):
    """Tilt about x and y, turn in the plane, and shift from the images' centre."""
    eulers = [(x_tilt_deg, angle, turn_deg) for angle in angles]
    turned = Rotation.from_euler("xyz", eulers, degrees=True).as_matrix() @ BLOBS.T
    return turned[:, :2].transpose(0, 2, 1) + shifts[:, None] + (np.array(RAW_SHAPE[::-1]) - 1) / 2


def shifts():
    return np.random.default_rng(0).normal(0, 2, (len(ANGLES), 2))


def write_series(folder, name="TS", noise=0.0, halves=False, turn_deg=85.0):
    """Write a raw stack with its .tlt and .xf, and perhaps its halves."""
    clean, rng = draw(raw_places(turn_deg, shifts())), np.random.default_rng(1)
    even, odd = clean / 2 + rng.normal(0, noise / 2**0.5, (2, *clean.shape)).astype(np.float32)
    stack = write(folder / f"{name}.mrc", even + odd, 5.0)
    if halves:
        write(folder / f"{name}_even.mrc", even, 5.0)
        write(folder / f"{name}_odd.mrc", odd, 5.0)
    back = Rotation.from_euler("z", -turn_deg, degrees=True).as_matrix()[:2, :2]
    np.savetxt(folder / f"{name}.tlt", ANGLES, "%.2f")
    np.savetxt(folder / f"{name}.xf", [[*back.ravel(), *(back @ -s)] for s in shifts()], "%.6f")
    return stack


def write_project(folder, tilt="", newstack="", **series):
    """Write an eTomo project of 40×80×64 voxels. Further lines go last, and so overrule."""
    write_series(folder, **series)
    (folder / "newst.com").write_text(
        "$newstack -StandardInput\nInputFile TS.mrc\nOutputFile TS_ali.mrc\nTransformFile TS.xf\n"
        f"SizeToOutputInXandY 64,80\nTaperAtFill 1,0\nAdjustOrigin\n{newstack}\n"
    )
    (folder / "tilt.com").write_text(
        "$tilt -StandardInput\nInputProjections TS_ali.mrc\nOutputFile TS_full_rec.mrc\n"
        "TILTFILE TS.tlt\nTHICKNESS 40\nRADIAL 0.35 0.035\nFalloffIsTrueSigma 1\nAdjustOrigin\n"
        f"{tilt}\n$if (-e ./savework) ./savework\n"
    )
    return folder


def blob_errors(volume, centre=None, binning=1):
    """Give how many voxels each blob is from its place. `centre` is an `(x, y, z)` index."""
    centre = (np.array(volume.shape[::-1]) - 1) / 2 if centre is None else np.array(centre)
    dark = ndimage.gaussian_filter(np.median(volume) - volume, 1)
    errors = []
    for place in (BLOBS / binning + centre)[:, ::-1]:
        reach = 2 + 3 // binning
        box = tuple(slice(max(0, round(c) - reach), round(c) + reach + 1) for c in place)
        peak = (dark[box] - 0.5 * dark[box].max()).clip(min=0)
        found = np.add(ndimage.center_of_mass(peak), [side.start for side in box])
        errors.append(np.linalg.norm(found - place))
    return np.array(errors)


def correlation(first, second):
    return np.corrcoef(np.ravel(first), np.ravel(second))[0, 1]
