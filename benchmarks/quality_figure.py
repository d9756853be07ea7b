"""How often the SNR figure is within 0.2 dB or two standard errors of the whole volume's truth."""

import argparse
import json
from pathlib import Path

import measures
import numpy as np
import scenes

import emrestore
from emrestore.quality.snr import true_snr_db
from emrestore.simulation.cell import cell_density
from emrestore.simulation.microscope import image_halves

SHAPE, SEEDS = (64, 256, 256), 8


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--work", type=Path, default=Path("build/benchmarks"), help="denoising.py's"
    )
    work, rows = parser.parse_args().work, {"before": [], "after": []}
    for name in ("vesicles", "crowded", "filaments"):
        scene = scenes.SIMULATED[name]
        for seed in range(SEEDS):
            rng = np.random.default_rng([scene["seed"], 1000 + seed])
            density = cell_density(SHAPE, scene["voxel"], rng, **scene["content"])
            settings = scenes.ANGLES_DEG, scene["voxel"], scene["defocus"], scene["snr"]
            even, odd, truth = image_halves(density, *settings, rng)
            result = emrestore.denoise_arrays(even, odd, model=work / f"{name}_short.safetensors")
            for key, volume in (("before", (even + odd) / 2), ("after", result.volume)):
                figure = result.figures["snr"][key]
                rows[key].append(
                    (figure["db"] - true_snr_db(volume, truth), figure["standard_error"])
                )
    results = {}
    for key, pairs in rows.items():
        miss, error = np.array(pairs).T
        results[key] = {
            "scenes": len(miss),
            "within": int(np.sum(np.abs(miss) <= np.maximum(0.2, 2 * error))),
            "mean_miss_db": round(miss.mean(), 2),
            "rms_miss_db": round(np.sqrt(np.mean(miss**2)), 2),
            "median_standard_error_db": round(np.median(error), 2),
        }
    measures.store("quality_figure", results)
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
