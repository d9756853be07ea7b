"""What Scipion adds to each tomogram, against one command for them all. Run in .venv-scipion.

The tomograms are small, so that nearly all of the time is overhead.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/scipion"))
import sandbox


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[20, 200])
    counts = parser.parse_args().counts
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        os.environ.update(sandbox.environment(work / "home"))
        results = measure(work, counts)
    text = json.dumps(results, indent=1)
    (sandbox.ROOT / "benchmarks/results/scipion.json").write_text(text + "\n")
    print(text)


def measure(work, counts):
    from pyworkflow.project import Manager

    from emrestore_plugin import protocols

    def engine(command, folder, *words):
        words = [command, "--even", folder, "--odd", folder, "--device", "cpu", *words]
        subprocess.run([sandbox.ENGINE, "-m", "emrestore", *words], check=True)

    def run(kind, **values):
        return sandbox.launch(project, sandbox.new(project, kind, **values))

    sandbox.simulate(work, ["one"])
    model = work / "model.safetensors"
    engine("train", work, "--steps", "50", "--output", model)
    project = Manager().createProject("overhead")
    os.chdir(project.path)
    imported_model, results = run(protocols.ProtEmrestoreImportModel, model_file=str(model)), {}
    for count in counts:
        folder = work / str(count)
        folder.mkdir()
        for index in range(count):
            for half in ("even", "odd"):
                (folder / f"TS_{index}_{half}.mrc").symlink_to(work / f"one_{half}.mrc")
        clock = [time.perf_counter()]
        engine("denoise", folder, "--model", model, "--output", folder / "out")
        clock.append(time.perf_counter())
        halves = run(
            protocols.ProtEmrestoreImportHalves, even_files=str(folder), odd_files=str(folder)
        )
        clock.append(time.perf_counter())
        inputs = {"tomograms": (halves, "tomograms"), "model": (imported_model, "model")}
        assert (
            run(protocols.ProtEmrestoreCryocarePredict, **inputs).denoised_tomograms.getSize()
            == count
        )
        clock.append(time.perf_counter())
        each = [round((end - start) / count, 2) for start, end in zip(clock, clock[1:])]
        results[count] = dict(zip(("command_seconds", "import_seconds", "predict_seconds"), each))
    return results


if __name__ == "__main__":
    main()
