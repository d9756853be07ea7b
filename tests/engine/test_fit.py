import mrcfile
import numpy as np
import pytest
import tifffile
import torch
from helpers import write
from scipy import fft, ndimage
from tilt_scenes import ANGLES, blob_errors, correlation, write_project

import emrestore
from emrestore.bindings.mrc.header import read_header
from emrestore.quality.snr import true_snr_db
from emrestore.tomography.slices import Slices

SPARSE = (np.arange(5) + 0.5) * 36
pytestmark = pytest.mark.long


def shapes(count, seed, shape=(20, 20)):
    """Flat blobs with sharp edges on a background of 0."""
    field = ndimage.gaussian_filter(
        np.random.default_rng(seed).normal(size=(count, *shape)), (0, 2.5, 2.5)
    )
    inside = np.pad(np.ones(np.subtract(shape, 8)), 4)
    return ndimage.gaussian_filter(1.0 * (field > -0.02) * inside, (0, 0.5, 0.5)).astype(np.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fit")
    write(folder / "references.mrcs", shapes(600, 0), 0)
    np.savetxt(folder / "sparse.tlt", SPARSE)
    np.savetxt(folder / "wedge.tlt", ANGLES)
    return folder


def trained(folder, name, **options):
    emrestore.fit_train(
        output=folder / f"{name}.safetensors", device="cpu", overwrite=True, **options
    )
    return folder / f"{name}.safetensors"


@pytest.fixture(scope="module")
def objects(folder):
    given = {"input": folder / "references.mrcs", "angles": folder / "sparse.tlt"}
    return trained(folder, "objects", **given, steps=80, batch=16)


@pytest.fixture(scope="module")
def slabs(folder):
    return trained(folder, "slabs", angles=folder / "wedge.tlt", steps=19, patch=32)


def series_of(truths, path, offset=0):
    slices = Slices.centred(SPARSE, truths.shape[1:], truths.shape[2])
    sinograms = slices.measure(torch.from_numpy(truths))
    np.savetxt(path.with_suffix(".tlt"), SPARSE)
    write(path, sinograms.transpose(0, 1).numpy() + offset)
    return slices.back_project(slices.filtered(sinograms)).numpy()


@pytest.mark.parametrize("shape", [(20, 20), (22, 36)])
def test_sparse_views_come_out_far_better_than_by_back_projection(shape, objects, tmp_path, run):
    truths = shapes(40, 1, shape)
    plain = series_of(truths, tmp_path / "TS.mrc")
    given = {"input": tmp_path / "TS.mrc", "thickness": shape[0], "output": tmp_path}
    assert run("fit", "reconstruct", **given, model=objects)[0] == 0
    ours = mrcfile.read(tmp_path / "TS_fit.mrc").transpose(1, 0, 2)
    assert true_snr_db(ours, truths) > true_snr_db(plain, truths) + 4
    assert "inferred" in read_header(tmp_path / "TS_fit.mrc").labels[-1]


@pytest.mark.parametrize("variant", ["trec-fbp", "trec", "only-fbp", "only-conv"])
@pytest.mark.parametrize("preset", ["default", "paper"])
def test_each_variant_trains_repeatably_and_is_applied(preset, variant, folder, tmp_path):
    given = {"input": folder / "references.mrcs", "angles": folder / "sparse.tlt", "patch": 9}
    options = {"preset": preset, "variant": variant, "steps": 1, "batch": 16}
    model = trained(tmp_path, "a", **given, **options)
    if variant == "trec-fbp":
        assert model.read_bytes() == trained(tmp_path, "b", **given, **options).read_bytes()
    series_of(shapes(2, 1, (10, 14)), tmp_path / "TS.mrc")
    emrestore.fit_reconstruct(tmp_path / "TS.mrc", tmp_path / "t.mrc", model=model, thickness=10)
    assert mrcfile.read(tmp_path / "t.mrc").shape == (10, 2, 14)


def test_a_project_keeps_its_geometry(slabs, tmp_path):
    write_project(tmp_path, "SHIFT 3 -2\nXAXISTILT 6\nEXCLUDELIST 4", noise=1)
    (tmp_path / "trimvol.com").write_text("$trimvol -f -rx -x 6,60 -y 11,70 -z 3,36 a b")
    emrestore.reconstruct(tmp_path, tmp_path / "plain.mrc")
    (item,) = emrestore.fit_reconstruct(tmp_path, tmp_path / "fit.mrc", model=slabs).items
    ours, plain = (read_header(tmp_path / name) for name in ("fit.mrc", "plain.mrc"))
    assert (ours.shape, ours.imod_origin, ours.imod_angles) == (
        plain.shape,
        plain.imod_origin,
        plain.imod_angles,
    )
    a, b = (
        ndimage.gaussian_filter(mrcfile.read(tmp_path / n), 1) for n in ("fit.mrc", "plain.mrc")
    )
    others = [correlation(np.roll(a, step, axis), b) for step in (1, -1) for axis in range(3)]
    assert correlation(a, b) > max(0.8, *others)
    assert item.figures["misfit"] < 0.8


def test_halves_alone_are_summed(slabs, tmp_path):
    write_project(tmp_path, noise=1, halves=True)
    halves = {half: tmp_path / f"TS_{half}.mrc" for half in ("even", "odd")}
    emrestore.fit_reconstruct(output=tmp_path / "t.mrc", **halves, model=slabs, thickness=40, bin=2)
    assert blob_errors(mrcfile.read(tmp_path / "t.mrc"), binning=2).max() < 0.5


def test_what_a_model_is_not_for_is_refused(objects, slabs, model_path, tmp_path, run):
    project, given = write_project(tmp_path / "p"), {"thickness": 20, "output": tmp_path / "out"}
    series_of(shapes(4, 1), tmp_path / "TS.mrc", offset=500)
    for words, options, cause in (
        ("fit reconstruct", {"input": project, "model": objects}, "21 views from -60° to 60°"),
        ("fit reconstruct", {"input": project, "model": slabs, "exclude": "1-4"}, "its angles"),
        ("fit reconstruct", {"input": project, "model": model_path}, "cryocare model"),
        ("fit reconstruct", {"input": tmp_path / "TS.mrc", "model": objects}, "background of 0"),
    ):
        code, text = run(*words.split(), **options, **given)
        assert (code, cause in text) == (1, True), text
    for words in ("fit upsample", "denoise --kind images"):
        code, text = run(
            *words.split(), input=tmp_path / "TS.mrc", model=slabs, output=tmp_path / "out"
        )
        assert (code, "fit" in text.replace(str(slabs), "")) == (1, True), text
    assert not list(tmp_path.glob("out/*.mrc"))


def test_noise_that_the_model_has_not_seen_is_named(objects, tmp_path):
    series_of(shapes(8, 1), tmp_path / "TS.mrc")
    noise = np.random.default_rng(0).normal(0, 4, (5, 8, 20)).astype(np.float32)
    write(tmp_path / "TS.mrc", mrcfile.read(tmp_path / "TS.mrc") + noise)
    (item,) = emrestore.fit_reconstruct(
        tmp_path / "TS.mrc", tmp_path, model=objects, thickness=20
    ).items
    assert "noisier" in item.figures["notes"][-1]


def test_pure_noise_is_named_and_a_dark_view_is_refused(slabs, tmp_path):
    write_project(tmp_path)
    images = np.random.default_rng(0).normal(100, 5, (21, 64, 80)).astype(np.float32)
    write(tmp_path / "TS.mrc", images, 10.0)
    (tmp_path / "TS.xf").unlink()
    given = {"model": slabs, "thickness": 12}
    (item,) = emrestore.fit_reconstruct(tmp_path / "TS.mrc", tmp_path / "a", **given).items
    assert "noisier" in item.figures["notes"][-1]
    images[4] = 0
    write(tmp_path / "TS.mrc", images, 10.0)
    with pytest.raises(emrestore.UserError, match="--exclude 5"):
        emrestore.fit_reconstruct(tmp_path / "TS.mrc", tmp_path / "b", **given)


def test_super_resolution_adds_true_detail_and_keeps_what_was_measured(folder, tmp_path):
    references = write(tmp_path / "references.mrcs", shapes(2400, 0, (15, 15)), 0)
    model = trained(tmp_path, "m", input=references, super_resolution=True, steps=150)
    truths = shapes(50, 1, (15, 15))
    radii = np.hypot(*np.ix_(*[np.fft.fftfreq(15, 1 / 15)] * 2))
    low = np.fft.ifft2(np.fft.fft2(truths) * (radii < 2.5)).real
    emrestore.fit_upsample(
        write(tmp_path / "a.mrcs", truths), tmp_path, model=model, factor=1, rings=3
    )
    assert (
        true_snr_db(mrcfile.read(tmp_path / "a_upsampled.mrc"), truths)
        > true_snr_db(low, truths) + 1
    )
    assert "inferred" in read_header(tmp_path / "a_upsampled.mrc").labels[-1]

    mrcfile.write(tmp_path / "v.mrc", truths[:3], voxel_size=(10, 20, 30))
    emrestore.fit_upsample(tmp_path / "v.mrc", tmp_path, model=model, factor=2)
    with mrcfile.open(tmp_path / "v_upsampled.mrc") as file:
        assert file.voxel_size.item() == (5, 10, 30)

    image = (100 + 100 * shapes(1, 2, (23, 31))[0]).astype(np.uint8)
    tifffile.imwrite(tmp_path / "b.tif", image)
    emrestore.fit_upsample(tmp_path / "b.tif", tmp_path, model=model, pixel_size_nm=6)
    with tifffile.TiffFile(tmp_path / "b_upsampled.tif") as file:
        assert "inferred" in file.pages[0].software
        assert file.pages[0].resolution == (0.5, 0.5)
        kept = fft.dctn(file.asarray(), norm="ortho")[:23, :31] / 3
    assert np.allclose(fft.idctn(kept, norm="ortho"), image, atol=1e-2)
