"""Time every command through the command line, Python and Scipion. Run in .venv-scipion.

Each run has one thread. Python's time is that of the call, once torch is imported. Scipion's is
that of the protocol, without the imports before it. `start` times --help and an input's error.
"""

import argparse
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/scipion"))
import measures
import sandbox

from emrestore.contract.options import COMMANDS

SIZES, WAYS = ("small", "usual", "tenfold"), ("command", "python", "scipion")
VOLUMES = (31, 67, 71), (197, 509, 521), (493, 1019, 1041)
BINNED = VOLUMES[0], (97, 251, 263), (209, 541, 566)
IMAGES = (251, 263), (2039, 2053), (6449, 6491)
#: Each input's maker in command_inputs.py, and its three shapes.
INPUTS = {
    "pair": ("pair", *BINNED),
    "image": ("image", *IMAGES),
    "crop": ("image", (61, 67), (127, 131), (401, 415)),
    "movies": ("movies", (1, 10, 251, 263), (1, 10, 4092, 4088), (10, 10, 4092, 4088)),
    "project": ("project", *VOLUMES),
    "slab": ("project", (31, 29, 71), (97, 29, 263), (97, 290, 263)),
    "target": ("target", (1, 251, 263), (1, 761, 1021), (10, 761, 1021)),
    "configurations": ("configurations", *BINNED),
    "scene": ("nothing", *BINNED),
    "none": ("nothing", ()),
}
HALVES, STEPS = {"even": "{in}", "odd": "{in}"}, {"steps": 20}
# The inputs' noise is white, and so shows no wedge.
WEDGE = {**HALVES, "tilt_range": (-60, 60), "trust_tilt_range": True}
FAST = {"input": "{in}/fast.tif"}


class Row(NamedTuple):
    """`options` may name `{in}`, `{shape}` and `{model}`, which the row `model` trains."""

    command: str
    input: str
    options: dict
    #: The protocol, and the imports that its fields point to.
    protocol: str = ""
    pointers: tuple = ()
    model: str = ""


ROWS = {
    "train": Row("train", "pair", {**HALVES, **STEPS}, "CryocareTrain", ("tomograms",)),
    "denoise": Row("denoise", "pair", HALVES, "CryocarePredict", ("tomograms",), "train"),
    "dewedge, training": Row(
        "dewedge",
        "pair",
        {**WEDGE, **STEPS, "stage": "model"},
        "DewedgeTrain",
        ("tomograms",),
    ),
    "dewedge": Row("dewedge", "pair", WEDGE, "DewedgePredict", ("tomograms",), "dewedge, training"),
    "train images": Row("train", "image", {**FAST, **STEPS}, "Noise2voidTrain", ("images",)),
    "denoise images": Row("denoise", "image", FAST, "ImagePredict", ("images",), "train images"),
    "halves": Row("halves", "movies", {"input": "{in}"}, "MovieHalves", ("movies",)),
    "reconstruct": Row("reconstruct", "project", {"input": "{in}"}, "ImportEtomo"),
    "export": Row("export", "project", {"input": "{in}"}, "ExportImod", ("tilt_series",)),
    "psf": Row("psf", "target", {"input": "{in}/scene_scan.tif"}, "EstimatePsf", ("images",)),
    "deconvolve": Row("deconvolve", "image", {**FAST, "sigma": 1.2}, "Deconvolve", ("images",)),
    "segment, training": Row(
        "segment",
        "image",
        {**FAST, **STEPS, "labels": "{in}/labels.tif", "train_only": True},
        "SegmentTrain",
        ("images",),
    ),
    "segment": Row("segment", "image", FAST, "Segment", ("images",), "segment, training"),
    "filter": Row("filter", "image", FAST, "Filter", ("images",)),
    "score": Row(
        "score", "image", {**FAST, "reference": "{in}/slow.tif"}, "Score", ("images", "reference")
    ),
    "fit train": Row(
        "fit train", "slab", {"angles": "{in}/TS.tlt", "steps": 3}, "FitTrain", ("tilt_series",)
    ),
    "fit reconstruct": Row(
        "fit reconstruct",
        "slab",
        {"input": "{in}"},
        "FitReconstruct",
        ("tilt_series",),
        "fit train",
    ),
    "fit train, SRes": Row(
        "fit train", "crop", {**FAST, **STEPS, "super_resolution": True}, "FitTrain", ("images",)
    ),
    "fit upsample": Row(
        "fit upsample",
        "crop",
        {**FAST, "allow_other_voxel_size": True},
        "FitUpsample",
        ("images",),
        "fit train, SRes",
    ),
    "simulate": Row("simulate", "scene", {"shape": "{shape}", "particles": 2}),
    **{
        f"cryocare {step}": Row(
            f"cryocare {step}", "configurations", {"conf": f"{{in}}/{step}.json"}
        )
        for step in ("extract", "train", "predict")
    },
    "cryocare scripts": Row("cryocare scripts", "none", {}),
    "demo": Row("demo", "none", {"train_seconds": 1}),
    "doctor": Row("doctor", "none", {}),
}
IN_PYTHON = """
import json, sys, time, torch, emrestore
began = time.perf_counter(), time.process_time()
getattr(emrestore, sys.argv[1])(**json.loads(sys.argv[2]))
times = {"seconds": time.perf_counter() - began[0], "cpu_seconds": time.process_time() - began[1]}
open("times.json", "w").write(json.dumps({key: round(one, 2) for key, one in times.items()}))
"""


def anonymous_kb(pid):
    """Give the memory of a process's descendants, without file cache."""
    total = 0
    with suppress(OSError, IndexError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            for child in (task / "children").read_text().split():
                own = Path(f"/proc/{child}/status").read_text().split("RssAnon:")[1].split()[0]
                total += int(own) + anonymous_kb(child)
    return total


def measured(work):
    def clocks():
        return time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    def watch():
        while not ended.wait(0.05):
            peaks.append(anonymous_kb(os.getpid()))

    peaks, ended, began = [0], threading.Event(), clocks()
    threading.Thread(target=watch, daemon=True).start()
    try:
        work()
    finally:
        ended.set()
    seconds, cpu_seconds = (round(end - start, 2) for start, end in zip(began, clocks()))
    return {
        "seconds": seconds,
        "cpu_seconds": cpu_seconds,
        "peak_gb": round(max(peaks) * 1.024e-6, 2),
    }


def words_of(command, options):
    words = [sandbox.ENGINE, "-m", "emrestore", *command.split()]
    for name, value in options.items():
        values = value if isinstance(value, tuple) else [value] * (value is not True)
        words += ["--" + name.replace("_", "-"), *map(str, values)]
    return words


class Bench:
    def __init__(self, work):
        self.work, self.imported, self.project = work, {}, None

    def engine(self, words, code=0):
        done = subprocess.run(words, cwd=self.work, capture_output=True, text=True)
        assert done.returncode == code, done.stderr

    def folder(self, row, size):
        maker, *shapes = INPUTS[row.input]
        shape = shapes[SIZES.index(size)]
        folder = self.work / "inputs" / "_".join(map(str, (maker, *shape)))
        if not (folder / ".whole").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            script = sandbox.ROOT / "benchmarks/command_inputs.py"
            self.engine([sandbox.ENGINE, script, self.work, folder, maker, *map(str, shape)])
            (folder / ".whole").touch()
        return folder, shape

    def options(self, row, size, folder=None):
        folder, shape = (folder, VOLUMES[0]) if folder else self.folder(row, size)
        options = {
            name: shape
            if one == "{shape}"
            else one.replace("{in}", str(folder))
            if isinstance(one, str)
            else one
            for name, one in row.options.items()
        }
        if row.model:
            options["model"] = str(self.model(row.model))
        return {
            **options,
            **({"output": "out"} if "output" in COMMANDS[row.command].types() else {}),
        }

    def model(self, name):
        path, row = self.work / name / "model.safetensors", ROWS[name]
        if not path.exists():
            options = {**self.options(row, "small"), "output": path.parent}
            self.engine(words_of(row.command, options))
        return path

    def command(self, row, size):
        words = words_of(row.command, self.options(row, size))
        return measured(lambda: self.engine(words))

    def python(self, row, size):
        if row.command.split()[0] in ("cryocare", "demo", "doctor"):
            return None
        call = row.command.replace(" ", "_"), json.dumps(self.options(row, size))
        whole = measured(lambda: self.engine([sandbox.ENGINE, "-c", IN_PYTHON, *call]))
        return {**whole, **json.loads((self.work / "times.json").read_text())}

    def scipion(self, row, size):
        if not row.protocol:
            return None
        from pwem.protocols import ProtImportMovies
        from pyworkflow.project import Manager

        from emrestore_plugin import protocols

        def source(output, name, **values):
            if (key := json.dumps([name, values])) not in self.imported:
                kind = getattr(protocols, f"ProtEmrestore{name}", ProtImportMovies)
                self.imported[key] = sandbox.launch_new(self.project, kind, **values)
            return self.imported[key], output

        self.project = self.project or Manager().createProject(f"run{os.getpid()}")
        os.chdir(self.project.path)
        (folder, shape), options = self.folder(row, size), self.options(row, size)
        folder, images = (
            str(folder),
            "stacks" if len(shape) == 3 and shape[0] > 1 else "micrographs",
        )
        sources = {
            "tomograms": lambda: source(
                "tomograms", "ImportHalves", even_files=folder, odd_files=folder
            ),
            "images": lambda: source(images, "ImportSem", filesPath=options["input"]),
            "reference": lambda: source(images, "ImportSem", filesPath=options["reference"]),
            "movies": lambda: source(
                "outputMovies",
                "ImportMovies",
                filesPath=folder,
                filesPattern="*.mrcs",
                samplingRate=10,
            ),
            "tilt_series": lambda: source(
                "tilt_series", "ImportEtomo", projects=folder, reconstruct=False
            ),
            "model": lambda: source("model", "ImportModel", model_file=options["model"]),
        }
        kind = getattr(protocols, f"ProtEmrestore{row.protocol}")
        fields = {"projects": folder, "thickness": shape[0], "blur_from": 2}
        if "labels" in options:
            fields.update(labels_from=2, label_files=options["labels"])
        values = {name: one for name, one in {**fields, **options}.items() if kind().getParam(name)}
        values.update(
            {name: sources[name]() for name in (*row.pointers, *["model"] * bool(row.model))}
        )
        run = sandbox.new(self.project, kind, **values)
        result = measured(lambda: sandbox.launch(self.project, run))
        assert not run.failures(), run.failures()
        shutil.rmtree(run._getExtraPath())
        return result

    def start(self, row):
        """Every input is a file of junk, and so is the output."""
        (junk := self.work / "junk").mkdir(exist_ok=True)
        options = self.options(row, "small", junk)
        names = ["TS_even.mrc", "TS_odd.mrc", "tilt.com", "a.mrcs", "out"]
        for name in [
            *names,
            *(Path(one).name for one in map(str, options.values()) if "junk/" in one),
        ]:
            (junk / name).write_text("junk")
        last = "output" if "output" in options else "model" if row.command == "doctor" else ""
        options.update({last: junk / "out"} if last else {})
        lines = {
            "help": (words_of(row.command, {"help": True}), 0),
            "error": (words_of(row.command, options), 1),
        }
        return {
            name: statistics.median(
                measured(partial(self.engine, *line))["seconds"] for _ in range(3)
            )
            for name, line in lines.items()
        }


def table(results):
    def times(figures):
        cells = [f"{one['cpu_seconds']:.1f}" if (one := figures.get(way)) else "–" for way in WAYS]
        return " / ".join(cells).rstrip(" /–")

    print("| Command | Usual input | Small | Usual | Tenfold | Memory |\n" + "|---" * 6 + "|")
    for name in (name for name in ROWS if name in results):
        sizes = [results[name].get(size, {}) for size in SIZES]
        peak = max(one[way]["peak_gb"] for one in sizes for way in WAYS if one.get(way))
        shape = "×".join(map(str, sizes[1].get("shape", ())))
        print(f"| {name} | {shape} | {' | '.join(map(times, sizes))} | {peak:.1f} GB |")
    for kind in ("help", "error"):
        times = sorted(
            (results[n]["start"][kind], n) for n in ROWS if "start" in results.get(n, {})
        )
        print(f"\n{kind}: {times[:1]} to {times[-1:]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="+", choices=["inputs", "start", *SIZES, "table"])
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--rows", nargs="+", choices=list(ROWS), default=list(ROWS))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    arguments = parser.parse_args()
    assert {row.command for row in ROWS.values()} == set(COMMANDS), "A command has no row."
    bench, results = Bench(arguments.work.resolve()), measures.load("commands")
    os.environ.update(sandbox.environment(bench.work / "home"), OMP_NUM_THREADS="1")
    os.environ.update(CUDA_VISIBLE_DEVICES="")
    # An installed package has its compiled modules.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    bench.model("train")
    for stage in (stage for stage in arguments.stages if stage != "table"):
        for name in arguments.rows:
            row, own = ROWS[name], results.setdefault(name, {})
            if stage == "inputs":
                bench.options(row, "small")
            elif stage == "start":
                own["start"] = bench.start(row)
            elif stage == "small" or row.input != "none":
                figures = own.setdefault(stage, {})
                figures["shape"] = bench.folder(row, stage)[1]
                for way in arguments.ways:
                    shutil.rmtree(bench.work / "out", ignore_errors=True)
                    figures[way] = getattr(bench, way)(row, stage)
            print(name, stage, own.get(stage), flush=True)
            # Another run may be at other rows.
            measures.store("commands", {**measures.load("commands"), name: own})
    if "table" in arguments.stages:
        table(results)


if __name__ == "__main__":
    main()
