"""Denoising quality against training time, beside real cryoCARE on the same cores.

Stages, each of which updates results/denoising.json:

  settings  choose cryoCARE's depth and batch, in short runs on the tuning scene
  curves    train cryoCARE on each scene, and store its quality against steps (hours)
  pace      time a few steps of cryoCARE and of the cryocare preset (needs an idle machine)
  timed     time and score our short runs (needs an idle machine)
  long      our five-minute runs, and the cryocare preset for ten times our one-minute run
  started   time our shortest runs from the pretrained weights (needs an idle machine)
  minute    from those weights, take the steps of the one-minute run of `timed`
  table     print the comparison

`timed` and `long` train from scratch. `settings`, `curves`, `long` and `minute` count steps, so
other work on the machine does not affect them.
"""

import argparse
import json
import math
import sys
from pathlib import Path

import measures
import mrcfile
import numpy as np
import scenes
import torch

import emrestore
from emrestore.contract.volumes import whole
from emrestore.learning.prediction import Predictor
from emrestore.learning.survey import Names, survey
from emrestore.quality.snr import true_snr_db

SCENES = ("vesicles", "crowded", "filaments", "real")
# Depth, patch and batch, with steps that take about equally long.
CANDIDATES = {(2, 32, 4): 1270, (3, 32, 4): 1150, (2, 72, 16): 10, (3, 72, 16): 10}
CURVE_STEPS = (400, 800, 1800, 3200, 6400, 9800)
# Training times. With start-up and the quality figure, the last is a one-minute command.
LADDER_SECONDS = (3, 6, 12, 24, 53)
PRESET = {"preset": "cryocare", "patch": 32, "batch": 4}
PEER_ENVIRONMENT = {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_CPP_MIN_LOG_LEVEL": "3"}


class Benchmark:
    def __init__(self, arguments):
        self.arguments, self.work = arguments, arguments.work

    def halves(self, scene, part):
        self.work.mkdir(parents=True, exist_ok=True)
        scenes.write_scene(scene, self.work, self.arguments.data)
        return [self.work / f"{scene}_{part}_{half}.mrc" for half in ("even", "odd")]

    def score(self, scene, model):
        """Score a model on the scene's test pair. The real pair has no truth, so estimate there."""
        even, odd = map(mrcfile.read, self.halves(scene, "test"))
        pair = survey(even, odd, None, Names(), trust=False)
        predictor = Predictor(emrestore.load_model(model), pair, torch.device("cpu"), 4)
        if scene == "real":
            parts = predictor.held_out_sums(whole(even.shape))
            signal, _, error = sum(part.totals for part in parts) / even.size
            return {"db": round(10 * math.log10(signal / error), 3), "error": round(error, 5)}
        result, truth = np.empty_like(even), mrcfile.read(self.work / f"{scene}_test_truth.mrc")
        for box, values in predictor.restore():
            result[box] = values
        shells = measures.shell_snr_db(result, truth).round(2).tolist()
        return {"db": round(true_snr_db(result, truth), 3), "shells_db": shells}

    def input_quality(self, scene):
        """Score the mean of the halves, which also shows if a stored curve's scene has changed."""
        if scene == "real":
            return {}
        mean = np.mean([mrcfile.read(half) for half in self.halves(scene, "test")], axis=0)
        truth = mrcfile.read(self.work / f"{scene}_test_truth.mrc")
        return {"shells_db": measures.shell_snr_db(mean, truth).round(2).tolist()}

    def peer(self, scene, folder, settings, steps, *extra):
        """Train cryoCARE, unless the folder already holds that many steps."""
        if not (self.work / folder / f"{steps}.tar.gz").exists():
            command = [
                self.arguments.cryocare_python,
                Path(__file__).with_name("cryocare_driver.py"),
            ]
            command += [*self.halves(scene, "train"), self.work / folder, *extra]
            command += [f"--{k}={v}" for k, v in zip(("depth", "patch", "batch"), settings)]
            measures.timed(command, self.arguments.cores, PEER_ENVIRONMENT)
        return json.loads((self.work / folder / "record.json").read_text())

    def short_peer_run(self, scene, folder, settings, steps):
        flags = "--epochs=1", f"--steps-per-epoch={steps}", "--validation-batches=1"
        return self.peer(scene, folder, settings, steps, *flags)["seconds_per_step"]

    def ours(self, scene, name, from_scratch=True, **options):
        even, odd = self.halves(scene, "train")
        model = self.work / f"{scene}_{name}.safetensors"
        if "train_seconds" in options:
            model.unlink(missing_ok=True)
        command = [sys.executable, "-m", "emrestore", "train", "--even", even, "--odd", odd]
        command += ["--output", model, "--device", "cpu", "--overwrite"]
        command += ["--from-scratch"] * from_scratch
        command += [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        run = measures.timed(command, self.arguments.cores)
        figures = json.loads(model.with_suffix(".training.json").read_text())["figures"]
        return run | {k: figures[k] for k in ("steps", "train_seconds")} | self.score(scene, model)

    def settings(self, _results):
        runs = []
        for settings, steps in CANDIDATES.items():
            folder = "choice_" + "_".join(map(str, settings))
            seconds = steps * self.short_peer_run("tuning", folder, settings, steps)
            db = self.score("tuning", self.work / folder / f"{steps}.tar.gz")["db"]
            runs.append({"settings": settings, "steps": steps, "seconds": round(seconds), "db": db})
        yield "settings", {"runs": runs, "best": max(runs, key=lambda run: run["db"])["settings"]}

    def curves(self, results):
        for scene in self.arguments.scenes:
            folder, last = f"curve_{scene}", CURVE_STEPS[-1]
            record = self.peer(
                scene, folder, results["settings"]["best"], last, f"--epochs={last // 200}"
            )
            curve, scores = [], {}
            for steps in CURVE_STEPS:
                # cryoCARE delivers the weights that validated best.
                so_far = [epoch for epoch in record["epochs"] if epoch["steps"] <= steps]
                best = min(so_far, key=lambda epoch: epoch["validation_loss"])["steps"]
                if best not in scores:
                    scores[best] = self.score(scene, self.work / folder / f"{best}.tar.gz")
                curve.append({"steps": steps} | scores[best])
            yield f"curve/{scene}", {"input": self.input_quality(scene), "points": curve}

    def pace(self, results):
        (self.work / "pace/40.tar.gz").unlink(missing_ok=True)
        peer = self.short_peer_run("vesicles", "pace", results["settings"]["best"], 40)
        preset = self.ours("vesicles", "pace", train_seconds=8, **PRESET)
        pace = {"cryocare": round(peer, 4), "preset": preset["train_seconds"] / preset["steps"]}
        yield "pace", {"cores": len(self.arguments.cores), "seconds_per_step": pace}

    def timed(self, _results):
        for scene in self.arguments.scenes:
            runs = [self.ours(scene, "short", train_seconds=s) for s in LADDER_SECONDS]
            yield f"timed/{scene}", {"input": self.input_quality(scene), "runs": runs}

    def long(self, results):
        for scene in self.arguments.scenes:
            minute = results[f"timed/{scene}"]["runs"][-1]
            pace = minute["train_seconds"] / minute["steps"]
            runs = {"five_minutes": self.ours(scene, "long", steps=round(290 / pace))}
            if scene != "real":
                steps = 10 * minute["seconds"] / results["pace"]["seconds_per_step"]["preset"]
                runs["preset"] = self.ours(scene, "preset", steps=round(steps), **PRESET)
            kept = ("steps", "db", "shells_db", "error")
            yield f"long/{scene}", {n: {k: r[k] for k in kept if k in r} for n, r in runs.items()}

    def started(self, results):
        steps = 1800 / results["pace"]["seconds_per_step"]["cryocare"]
        for scene in self.arguments.scenes:
            wanted, runs = peer_quality(results[f"curve/{scene}"]["points"], steps), []
            for seconds in (1, *LADDER_SECONDS):
                runs.append(self.ours(scene, "started", False, train_seconds=seconds))
                if runs[-1]["db"] >= wanted:
                    break
            yield f"started/{scene}", {"input": self.input_quality(scene), "runs": runs}

    def minute(self, results):
        for scene in self.arguments.scenes:
            steps = results[f"timed/{scene}"]["runs"][-1]["steps"]
            run = self.ours(scene, "minute", False, steps=steps)
            yield f"minute/{scene}", {k: run[k] for k in ("steps", "db", "shells_db") if k in run}

    def table(self, results):
        print("Scene | cryoCARE 1, 5, 30 min | from scratch: 1, 5 min | time to its 30 |", end=" ")
        print("pretrained: 1 min | time to its 30 | worst shell from scratch")
        for scene in self.arguments.scenes:
            curve, short, long = (results[f"{k}/{scene}"] for k in ("curve", "timed", "long"))
            stored, now = (part["input"].get("shells_db", 0) for part in (curve, short))
            if not np.allclose(stored, now, atol=0.1):
                sys.exit(f"The scene {scene} has changed. Run the stage `curves` again.")
            pace = results["pace"]["seconds_per_step"]["cryocare"]
            theirs = [peer_quality(curve["points"], 60 * minutes / pace) for minutes in (1, 5, 30)]
            minute = short["runs"][-1]
            cells = [f"{db:.2f} dB" for db in (*theirs, minute["db"], long["five_minutes"]["db"])]
            pretrained = results.get(f"minute/{scene}")
            cells += [
                time_to(theirs[-1], short),
                f"{pretrained['db']:.2f} dB" if pretrained else "",
            ]
            cells.append(time_to(theirs[-1], results[f"started/{scene}"]))
            if scene != "real":
                # A shell has signal if that is at least a hundredth of its noise.
                margins = np.subtract(minute["shells_db"], long["preset"]["shells_db"])
                cells.append(f"{margins[np.array(now) > -20].min():+.2f} dB")
            print(" | ".join([scene, *cells]))
        return ()


def time_to(db, ladder):
    reached = next((run["seconds"] for run in ladder["runs"] if run["db"] >= db), math.inf)
    return f"{reached:.1f} s ({1800 / reached:.0f}×)"


def peer_quality(points, steps):
    """Give the peer the best that it had up to the next stored point."""
    reached = next((i for i, point in enumerate(points) if point["steps"] >= steps), None)
    if reached is None:
        sys.exit(f"The stored curve ends before step {steps:.0f}. Use fewer cores, or extend it.")
    return max(point["db"] for point in points[: reached + 1])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    stages = ["settings", "curves", "pace", "timed", "long", "started", "minute", "table"]
    parser.add_argument("stages", nargs="+", choices=stages)
    parser.add_argument("--cryocare-python", type=Path, help="a Python that has cryoCARE 0.3")
    parser.add_argument("--data", type=Path, help="the test data, for the real pair")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--cores", type=int, nargs="+", default=[0])
    parser.add_argument("--scenes", nargs="+", choices=SCENES, default=SCENES)
    arguments = parser.parse_args()
    torch.set_num_threads(len(arguments.cores))
    for stage in arguments.stages:
        for key, value in getattr(Benchmark(arguments), stage)(measures.load("denoising")):
            measures.store("denoising", measures.load("denoising") | {key: value})


if __name__ == "__main__":
    main()
