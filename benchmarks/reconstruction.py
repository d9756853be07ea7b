"""Time `emrestore reconstruct` on even, odd and full, beside ASTRA's CPU FBP and IMOD.

ASTRA is timed if it can be imported, and IMOD if `newstack` and `tilt` are on the PATH.
"""

import argparse
import importlib.util
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import mrcfile
import numpy as np
from measures import load, store, timed

from emrestore.bindings.imod.tables import table_text

ANGLES = np.linspace(-60, 60, 41)
NEWSTACK = (
    "InputFile TS{half}.mrc\nOutputFile TS{half}_ali.mrc\nTransformFile TS.xf\nTaperAtFill 1,0\n"
)
TILT = (
    "InputProjections TS{half}_ali.mrc\nOutputFile TS{half}_full_rec.mrc\nTILTFILE TS.tlt\n"
    "THICKNESS {thickness}\nRADIAL 0.35 0.035\nMODE 2\n{more}"
)
# Thickness, side, and further lines of tilt.com.
CASES = {
    "plain": (300, 1024, ""),
    "x_tilt": (300, 1024, "XAXISTILT 4.0\n"),
    "local": (300, 1024, "XAXISTILT 1.0\nLOCALFILE TSlocal.xf\n"),
    "small": (120, 480, ""),
    "large": (400, 1536, ""),
}
HALVES = ("", "_even", "_odd")


def transforms(turns_deg, shifts):
    cosine, sine = np.cos(np.deg2rad(turns_deg)), np.sin(np.deg2rad(turns_deg))
    return np.column_stack([cosine, -sine, sine, cosine, shifts])


def make_project(folder, thickness, side, more):
    rng, views = np.random.default_rng(0), len(ANGLES)
    even, odd = rng.normal(20, 4, (2, views, side, side)).astype(np.float32)
    for half, stack in zip(HALVES, (even + odd, even, odd)):
        mrcfile.write(folder / f"TS{half}.mrc", stack, voxel_size=8.0)
    (folder / "TS.tlt").write_text(table_text(ANGLES))
    shifts = rng.normal(0, 10, (views, 2))
    (folder / "TS.xf").write_text(table_text(transforms(rng.normal(85, 0.2, views), shifts)))
    # Five by five patches, each off by 0.2 degrees in tilt and in turn, and 0.5 px at its centre.
    patches = []
    for y, x in itertools.product(np.linspace(-0.4, 0.4, 5) * side, repeat=2):
        tilts = rng.normal(0, 0.2, views)
        lines = transforms(rng.normal(0, 0.2, views), rng.normal(0, 0.5, (views, 2)))
        seen, meant = (
            np.stack([x * np.cos(np.deg2rad(ANGLES + d)), 0 * d + y], 1) for d in (tilts, 0 * tilts)
        )
        lines[:, 4:] += meant - (lines[:, :4].reshape(-1, 2, 2) @ seen[..., None])[..., 0]
        patches.append(table_text(tilts) + table_text(lines))
    head = f"5 5 {side // 10} {side // 10} {side // 5} {side // 5} 0 8.0 0\n"
    (folder / "TSlocal.xf").write_text(head + "".join(patches))
    for name, program, text in (("newst", "newstack", NEWSTACK), ("tilt", "tilt", TILT)):
        options = text.format(half="", thickness=thickness, more=more)
        (folder / f"{name}.com").write_text(f"${program} -StandardInput\nAdjustOrigin\n{options}")


def astra_seconds(thickness, side, slices=32):
    """The fastest of ASTRA's CPU projectors on one tomogram, scaled up from some slices."""
    import astra

    grid = astra.create_vol_geom(thickness, side)
    rays = astra.create_proj_geom("parallel", 1.0, side, np.deg2rad(ANGLES))
    sinogram = astra.data2d.create("-sino", rays, np.random.default_rng(0).random((41, side)))
    ids = {"ProjectionDataId": sinogram, "ReconstructionDataId": astra.data2d.create("-vol", grid)}
    times = []
    for kind in ("line", "linear"):
        projector = astra.create_projector(kind, rays, grid)
        algorithm = astra.algorithm.create({"type": "FBP", "ProjectorId": projector, **ids})
        began = time.perf_counter()
        for _ in range(slices):
            astra.algorithm.run(algorithm)
        times.append((time.perf_counter() - began) * side / slices)
    return round(min(times), 1)


def imod_seconds(folder, thickness, more, cores):
    """newstack and tilt for the three stacks, all at once on the same cores. Nothing is rotated."""
    began, runs = time.perf_counter(), []
    for half in HALVES:
        for program, text in (("newstack", NEWSTACK), ("tilt", TILT)):
            options = text.format(half=half, thickness=thickness, more=more)
            (folder / f"{program}{half}.in").write_text(options)
        script = f"newstack -StandardInput <newstack{half}.in && tilt -StandardInput <tilt{half}.in"
        command = ["taskset", "-c", ",".join(map(str, cores)), "sh", "-c", script]
        one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
        runs.append(
            subprocess.Popen(command, cwd=folder, env=one_thread, stdout=subprocess.DEVNULL)
        )
    if any(run.wait() for run in runs):
        raise RuntimeError("IMOD failed")
    return round(time.perf_counter() - began, 1)


def correlation(ours, theirs):
    """Compare the middle of a z-y-x tomogram with IMOD's unrotated one."""
    with mrcfile.mmap(ours) as a, mrcfile.mmap(theirs, permissive=True) as b:
        middle = tuple(slice(size // 4, size // 4 + 100) for size in a.data.shape)
        both = a.data[middle].ravel(), b.data.transpose(1, 0, 2)[::-1][middle].ravel()
        return round(float(np.corrcoef(*both)[0, 1]), 4)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--cores", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    results = load("reconstruction")
    for case in arguments.cases:
        thickness, side, more = CASES[case]
        with tempfile.TemporaryDirectory() as name:
            folder, runs = Path(name), []
            make_project(folder, thickness, side, more)
            command = [sys.executable, "-m", "emrestore", "reconstruct", "--device", "cpu"]
            command += ["--input", folder, "--output", folder / "out"]
            for _ in range(arguments.repeats):
                shutil.rmtree(folder / "out", ignore_errors=True)
                runs.append(timed(command, arguments.cores))
            result = min(runs, key=lambda run: run["seconds"])
            for half in HALVES[1:]:
                (folder / f"out/TS{half}_rec.mrc").unlink()
            if not more and importlib.util.find_spec("astra"):
                result["astra_seconds"] = astra_seconds(thickness, side)
            if shutil.which("newstack") and shutil.which("tilt"):
                result["imod_seconds"] = imod_seconds(folder, thickness, more, arguments.cores)
                theirs = folder / "TS_full_rec.mrc"
                result["correlation"] = correlation(folder / "out/TS_rec.mrc", theirs)
        print(case, result)
        results[case] = result
        store("reconstruction", results)


if __name__ == "__main__":
    main()
