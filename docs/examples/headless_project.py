"""Build and run a Scipion project with no GUI: import halves, train, and denoise.

scipion3 python headless_project.py PROJECT EVEN ODD [--gpus 0 1] [--train-seconds 60]
"""

import argparse
import os
import sys

from pyworkflow.project import Manager

from emrestore_plugin import protocols

parser = argparse.ArgumentParser(description=__doc__)
for name in ("project", "even", "odd"):
    parser.add_argument(name)
parser.add_argument("--gpus", nargs="*", default=[])
parser.add_argument("--train-seconds", type=float)
arguments = parser.parse_args()
even, odd = os.path.abspath(arguments.even), os.path.abspath(arguments.odd)
compute = {"useGpu": bool(arguments.gpus), "gpuList": " ".join(arguments.gpus)}

project = Manager().createProject(arguments.project)
os.chdir(project.path)  # Scipion stores paths relative to the project.


def run(kind, inputs=(), **values):
    protocol = project.newProtocol(kind, **values)
    for field, source, output in inputs:
        getattr(protocol, field).set(source)
        getattr(protocol, field).setExtended(output)
    problems = protocol.validate()
    if problems:
        sys.exit("\n".join(problems))
    project.launchProtocol(protocol, wait=True)
    print("\n".join(protocol.summary()))
    # A failed run raises nothing, and a finished one may have set some items aside.
    if not protocol.isFinished() or protocol.failures():
        sys.exit(f"{protocol.getRunName()} failed.")
    return protocol


halves = run(protocols.ProtEmrestoreImportHalves, even_files=even, odd_files=odd)
tomograms = ("tomograms", halves, "tomograms")
training = run(
    protocols.ProtEmrestoreCryocareTrain,
    [tomograms],
    first_tomograms=3,
    train_seconds=arguments.train_seconds,
    **compute,
)
denoising = run(
    protocols.ProtEmrestoreCryocarePredict,
    [tomograms, ("model", training, "model")],
    numberOfThreads=len(arguments.gpus) + 1,
    **compute,
)
for tomogram in denoising.denoised_tomograms:
    print(tomogram.getTsId(), os.path.abspath(tomogram.getFileName()))
