"""A sound file of each format that emrestore parses itself, and what reads it."""

import dataclasses
import json
import shutil
from functools import partial

import numpy as np
import PIL.Image
import tifffile
from helpers import CRYOCARE, random_network, write, write_pair
from movie_files import write_eer, write_mdoc, write_tiff
from test_pipelines import write_aln, write_star
from test_positions import GRID, POINTS
from tilt_scenes import ANGLES, write_project

import emrestore
from emrestore.bindings import imod_models, relion, serialem
from emrestore.bindings.cryocare_configs import Config
from emrestore.bindings.imod.defocus import read_defocus
from emrestore.bindings.imod.geometry import make_plan
from emrestore.bindings.particles import read_star
from emrestore.commands.movie_inputs import find_sources
from emrestore.commands.reconstruct import check_plan
from emrestore.commands.series import find_series
from emrestore.contract.jobs import Record, read_job, read_record, to_json
from emrestore.contract.options.halves import HalvesOptions
from emrestore.contract.options.tomography import GeometryOptions
from emrestore.contract.positions import star_text
from emrestore.contract.psf_file import read_noise, read_psf
from emrestore.contract.volumes import whole
from emrestore.io.gains import read_gain
from emrestore.io.images import open_image
from emrestore.io.movies import Movie
from emrestore.learning.model import Model, ModelInfo

PIXELS = np.random.default_rng(0).integers(1, 200, (3, 16, 24), dtype=np.uint8)
_VENDORS = {
    "tescan": (50431, b"PixelSizeX=2e-9\r\nImageStripSize=3\r\n"),
    "thermo": (34682, b"[Scan]\nPixelWidth=2e-9\n[Image]\nResolutionX=24\nResolutionY=13\n"),
    "zeiss": (34118, b"0\r\n0\r\n0\r\n4.6875e-11\r\n"),
}
_STAR = "relion/Align/job003"


def geometry(path, _file=None):
    (series,) = find_series([path], (), (), GeometryOptions())
    check_plan(series, None)
    plan = make_plan(series)
    assert np.isfinite(plan.geometry.matrices).all()
    assert np.isfinite(plan.to_raw).all()
    return plan.geometry.shape, plan.geometry.matrices.tolist(), plan.to_raw.tolist(), plan.origin


def _movies(path):
    sources = find_sources([path], HalvesOptions(input=path, output="out"))
    views = [(view.movie.path, view.angle_deg, view.dose) for one in sources for view in one.views]
    return views, [one.pixel_size_angstrom for one in sources]


def _image(path):
    image = open_image(path)
    return image[whole(image.shape)].tolist(), image.pixel_size_angstrom


def _movie(path):
    (movie := Movie(path, 2)).check()
    return movie.load()(1).tolist()


def _points(positions):
    return positions.on(GRID, None).points.tolist()


def _config(path):
    config = Config(path)
    return config.pairs(), config.text("path"), config.count("epochs"), config.gpu


def readers(root):
    """Give a function of a path for each sample, by its path under `root`."""
    project, kept, aln, star = (
        partial(geometry, root / name)
        for name in ("imod", "edf", "aretomo/TS.aln", f"{_STAR}/tomograms.star")
    )
    names = ("TS.tlt", "TS.xf", "TSlocal.xf", "newst.com", "tilt.com", "trimvol.com")
    return {
        **{f"imod/{name}": project for name in names},
        "edf/TS.edf": kept,
        "aretomo/TS.aln": aln,
        f"{_STAR}/tomograms.star": lambda path: (star(), list(relion.read_tomograms(path))),
        f"{_STAR}/TS_1.star": star,
        "movies/TS.mdoc": _movies,
        "a.defocus": read_defocus,
        "defects.txt": lambda path: serialem.read_defects(path, (16, 24), path).tolist(),
        "particles.star": lambda path: [_points(one) for one in read_star(path)],
        "psf.json": lambda path: (read_psf(path), read_noise(path)),
        "job.json": read_job,
        "record.json": read_record,
        "config.json": _config,
        **dict.fromkeys(("plain.tif", "imagej.tif", "tiled.ome.tif", "a.png", "a.mrc"), _image),
        **dict.fromkeys(("tescan.tif", "thermo.tif", "zeiss.tif"), _image),
        "a.mod": lambda path: _points(imod_models.read_model(path)),
        "a.eer": _movie,
        "movies/0.tif": _movie,
        "a.gain": lambda path: read_gain(path).tolist(),
        **dict.fromkeys(("model.safetensors", "model.tar"), emrestore.load_model),
    }


def write_samples(root):
    (root / "a.defocus").write_text("5 0 0. 0. 0 3\n1 1 -3 -3 900 800 45 80\n2 2 0 0 700 0 0 85\n")
    _write_series(root)
    blocks = [
        {"TiltAngle": angle, "SubFramePath": f"X:\\{rank}.tif", "ExposureDose": 3.5}
        | {"PriorRecordDose": 3.5 * rank, "NumSubFrames": 3, "TimeStamp": 60 * rank}
        for rank, angle in enumerate((0.01, 3.02, -2.99))
    ]
    for rank in range(3):
        write_tiff(root / f"movies/{rank}.tif", PIXELS)
    write_mdoc(root / "movies/TS.mdoc", blocks, "PixelSpacing = 2\nImageSize = 12 8\nVoltage = 300")
    (root / "defects.txt").write_text(
        "CameraSizeX 24\nCameraSizeY 16\nBadColumns 10 11\nBadPixels 5 7\nUsableArea 0 0 0 22\n"
        "PartialBadRow 6 2 2 9\n"
    )
    noise = {"sd": 2, "variance_at_zero": 1, "alpha": 0.5, "least_variance": 1}
    ellipse = {"major_sigma_px": 2, "minor_sigma_px": 1, "angle_deg": 30}
    even, odd = write_pair(root)
    for name, content in {
        "psf": {"gaussian_sigma_px": 1.5, "pixel_size_nm": 4, "elliptical": ellipse}
        | {"noise": noise | {"along": [0.3, 0.1], "across": [0]}},
        "job": {"command": "simulate", "options": {"output": "o", "shape": [9, 9, 9], "snr": 1.5}},
        "record": dataclasses.asdict(Record("a", "done")),
        "config": {"even": [even], "odd": [odd], "path": "p", "epochs": 2, "gpu_id": [0]},
    }.items():
        (root / f"{name}.json").write_text(to_json(content))
    _write_images(root)
    (root / "particles.star").write_text(star_text(POINTS, "TS", GRID))
    (root / "a.mod").write_bytes(imod_models.model_bytes(POINTS, [2, 3], GRID))
    architecture = {"name": "unet", "depth": 1, "channels": 1, "kernel": 3}
    info = ModelInfo(architecture, normalisation={"mean": 0, "std": 1}, voxel_size_angstrom=10)
    emrestore.save_model(Model(random_network(**architecture), info), root / "model.safetensors")
    shutil.unpack_archive(CRYOCARE / "tiny_depth2.tar.gz", root / "model")
    for path in (path for path in root.glob("model/*/*") if path.suffix != ".json"):
        if path.name != "weights_best.h5":
            path.unlink()
    shutil.make_archive(root / "model", "tar", root / "model")


def _write_series(root):
    more = "LOCALFILE TSlocal.xf\nSHIFT 1.0 2.0\nXAXISTILT 2.5\nEXCLUDELIST 1-2,14\nIMAGEBINNED 1"
    write_project(root / "imod", more, "BinByFactor 1")
    patch = " ".join(["0.1"] * len(ANGLES)) + "\n" + "1.0 0.0 0.0 1.0 0.5 0.5\n" * len(ANGLES)
    (root / "imod/TSlocal.xf").write_text("2 2 10 10 40 50 0 5.0 0\n" + patch * 4)
    (root / "imod/trimvol.com").write_text("$trimvol -f -rx -x 6,60 -ny 70 -z 3,36 a b\n")
    ends = {"XMin": 6, "XMax": 60, "ZMin": 3, "ZMax": 36, "SwapYZ": "false"}
    lines = [f"Setup.Post.Trimvol.{key}={value}\n" for key, value in ends.items()]
    (write_project(root / "edf") / "TS.edf").write_text("".join(lines))
    write_aln(root / "aretomo", "from 1")
    write_star(root / "relion")


def _write_images(root):
    tifffile.imwrite(root / "plain.tif", PIXELS[0])
    sizes = {"resolution": (0.5, 0.5), "metadata": {"unit": "nm", "spacing": 3, "axes": "ZYX"}}
    tifffile.imwrite(root / "imagej.tif", PIXELS, imagej=True, **sizes)
    sizes = {"metadata": {"PhysicalSizeX": 2, "PhysicalSizeXUnit": "nm"}, "compression": "zlib"}
    tifffile.imwrite(root / "tiled.ome.tif", PIXELS[0], tile=(16, 16), **sizes)
    for vendor, (tag, text) in _VENDORS.items():
        extra = [(tag, "B", len(text), text, True)]
        tifffile.imwrite(root / f"{vendor}.tif", PIXELS[0], metadata=None, extratags=extra)
        assert open_image(root / f"{vendor}.tif").pixel_size_angstrom == 20, vendor
    PIL.Image.fromarray(PIXELS[0]).save(root / "a.png")
    write(root / "a.mrc", PIXELS.view(np.int8))
    write_eer(root / "a.eer", PIXELS > 180)
    xml = "<defects><point>10,3</point><col>9-10</col><area>5,8,6,9</area></defects>"
    gain = np.ones((16, 24), np.float32)
    write_tiff(root / "a.gain", gain, extratags=[(65100, "s", 0, xml, True)])


def header_of(content):
    """Split a model file into its JSON and its weights."""
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]
