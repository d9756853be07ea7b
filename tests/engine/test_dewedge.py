"""`emrestore dewedge`, and the CTF correction that `denoise` has too."""

import functools

import mrcfile
import numpy as np
import pytest
from helpers import CRYOCARE, record, scene, write, write_pair
from scipy import ndimage
from tilt_scenes import correlation, write_project

import emrestore
from emrestore.simulation.cell import cell_density
from emrestore.simulation.microscope import image_halves

SHAPE = (48, 64, 96)
RANGE = (-60, 60)
BRIEFLY = {"steps": 2, "patch": 16}


@functools.cache
def density(shape=SHAPE, seed=7):
    """The object of `scene`, dark as in a tomogram."""
    return -cell_density(shape, 14.0, np.random.default_rng(seed), membranes=0.5, particles=4)


def in_the_wedge(volume):
    z, y, x = np.meshgrid(*map(np.fft.fftfreq, volume.shape), indexing="ij")
    radius = np.sqrt(z**2 + y**2 + x**2)
    chosen = (np.abs(z) > 2 * np.abs(x)) & (radius > 0.03) & (radius < 0.2)
    return np.fft.ifftn(np.fft.fftn(volume) * chosen).real


@pytest.fixture(scope="module")
def filling(model):
    pair = scene((64, 128, 128), seed=50)
    settings = {"steps": 200, "patch": 40, "voxel_size_angstrom": 14.0, "device": "cpu"}
    return emrestore.dewedge_arrays(*pair[:2], RANGE, model=model, fine_tune=True, **settings).model


@pytest.fixture(scope="module")
def brief(tmp_path_factory):
    folder = tmp_path_factory.mktemp("brief")
    emrestore.dewedge(*write_pair(folder), folder, tilt_range=RANGE, defocus_um=3, **BRIEFLY)
    return folder / "model.safetensors"


@pytest.mark.long
def test_the_wedge_of_an_unseen_scene_is_filled_and_the_rest_is_kept(model, filling):
    pair = scene(SHAPE, seed=7)
    denoised = emrestore.denoise_arrays(*pair[:2], model=model).volume
    filled = emrestore.dewedge_arrays(*pair[:2], RANGE, model=filling).volume
    wedge = in_the_wedge(density())
    before, after = (correlation(in_the_wedge(one), wedge) for one in (denoised, filled))
    assert after > before + 0.15
    before, after = (correlation(v - in_the_wedge(v), pair.truth) for v in (denoised, filled))
    assert after > before - 0.01


@pytest.mark.long
def test_pure_noise_gets_no_structure(filling):
    first, second = scene(SHAPE, seed=7), scene(SHAPE, seed=8)
    even, odd = first.even - first.odd, second.even - second.odd
    filled = emrestore.dewedge_arrays(even, odd, RANGE, model=filling, trust_halves=True).volume
    noise = (even + odd) / 2
    assert filled.std() < 0.4 * noise.std()
    assert in_the_wedge(filled).std() < 0.15 * noise.std()


@pytest.mark.long
def test_correcting_the_ctf_takes_the_halo_from_a_membrane():
    wall = np.zeros((32, 48, 96), np.float32)
    wall[..., 47:50] = 1
    angles, rng = tuple(np.linspace(-60, 60, 41).tolist()), np.random.default_rng(0)
    *halves, _ = image_halves(ndimage.gaussian_filter(wall, 0.7), angles, 14.0, 4.0, 1, rng)

    def halo(result):
        profile = result.volume[8:-8].mean((0, 1))
        profile -= np.r_[profile[30:38], profile[59:67]].mean()
        return profile[40:57].max() / -profile[48]

    given = {"voxel_size_angstrom": 14.0, "trust_halves": True, "patch": 24}
    plain = emrestore.denoise_arrays(*halves, steps=120, **given)
    given |= {"model": plain.model, "defocus_um": 4.0}
    assert halo(plain) > 0.25
    assert halo(emrestore.denoise_arrays(*halves, **given)) < 0.06
    given |= {"fine_tune": True, "steps": 60, "patch": 32}
    assert halo(emrestore.dewedge_arrays(*halves, RANGE, **given)) < 0.06


def test_each_tomogram_has_its_own_range_and_defocus(run, tmp_path):
    write_pair(tmp_path / "in", "A_rec")
    write_pair(tmp_path / "in", "B", scene(tilts=(-35, 60, 33)))
    write(tmp_path / "B_mask.mrc", (np.indices((32, 64, 64))[2] < 40).astype(np.int8))
    np.savetxt(tmp_path / "in/a.TLT", np.linspace(60, -60, 41))
    np.savetxt(tmp_path / "in/B.rawtlt", np.linspace(-60, 35, 33))
    for name, nanometres in (("A", 3000), ("B", 3300)):
        (tmp_path / f"{name}.defocus").write_text(f"1 41 -60 60 {nanometres}\n")
    given = {"even": tmp_path / "in", "odd": tmp_path / "in", "output": tmp_path / "out"}
    given |= {"defocus_file": tmp_path, "mask": tmp_path / "B_mask.mrc", **BRIEFLY}
    code, said = run("dewedge", **given)
    assert code == 0, said
    first, second = (record(tmp_path / f"out/{n}_dewedged.mrc")["figures"] for n in ("A_rec", "B"))
    assert (first["tilt_range_deg"], first["ctf"]["defocus_um"]) == ([-60, 60], 3)
    assert (second["tilt_range_deg"], second["ctf"]["defocus_um"]) == ([-35, 60], 3.3)
    assert (second["snr"], second["ctf"]["corrected_by"]) == (None, "loss")
    assert "mirrored" in said
    with mrcfile.open(tmp_path / "out/B_dewedged.mrc") as file:
        assert "missing wedge inferred, CTF corrected. Not for averaging." in file.get_labels()[-1]
    assert run("dewedge", **given)[1].count("is up to date") == 3
    (tmp_path / "B.defocus").write_text("1 41 -60 60 5000\n")
    assert "--overwrite" in run("dewedge", **given)[1]


def test_a_stored_model_gives_the_same_result_in_any_tiles(brief, tmp_path):
    given = {"model": brief, "defocus_um": 3, "voxel_size_angstrom": 14.0, "tile_memory_gb": 0.001}
    result = emrestore.dewedge_arrays(*scene()[:2], RANGE, **given)
    stored = mrcfile.read(brief.with_name("TS_dewedged.mrc"))
    assert np.abs(result.volume - stored).max() < 1e-3 * stored.std()
    narrow = scene(tilts=(-40, 40, 27))
    (note,) = emrestore.dewedge_arrays(*narrow[:2], (-40, 40), **given).figures["notes"]
    assert "no range like -40° to 40°" in note


@pytest.mark.long
def test_withheld_views_are_kept_from_the_halves_and_scored(tmp_path):
    project = write_project(tmp_path / "p", noise=0.3, halves=True)
    (item,) = emrestore.dewedge(input=project, output=tmp_path, withhold_beyond=42, **BRIEFLY).items
    figures = item.figures
    assert figures["tilt_range_deg"] == (-42, 42)
    assert figures["withheld"]["angles_deg"] == [-60, -54, -48, 48, 54, 60]
    assert record(tmp_path / "halves/TS_even_rec.mrc")["figures"]["views"] == 15
    assert item.outputs["result"].endswith("TS_check.mrc")


@pytest.mark.parametrize(
    ("command", "given", "cause"),
    [
        ("dewedge", {}, "Give --tilt-range MIN MAX, or --angles"),
        ("dewedge", {"tilt_range": [60, -60]}, "must go upwards"),
        ("dewedge", {"tilt_range": [-1, 1]}, "at least 40°"),
        ("dewedge", {"tilt_range": [-40, 40]}, "--trust-tilt-range"),
        ("dewedge", {"withhold_beyond": 45}, "needs the tilt series"),
        ("dewedge", {"tilt_range": [-60, 60], "model": "denoiser"}, "--fine-tune"),
        ("dewedge", {"tilt_range": [-60, 60], "model": "filling"}, "Give --defocus-um"),
        ("dewedge", {"tilt_range": [-60, 60], "model": "unet", "fine_tune": True}, "afresh"),
        ("denoise", {"model": "filling"}, "Use it with dewedge"),
        ("denoise", {"phase_flipped": True}, "needs --defocus-um"),
        ("denoise", {"defocus_um": 30000}, "from 0 to 50 µm"),
        ("denoise", {"defocus_file": "absent.defocus"}, "absent.defocus"),
        ("denoise", {"defocus_um": 3, "kind": "images"}, "only in tomograms"),
    ],
)
def test_what_cannot_work_is_refused(run, model_path, brief, tmp_path, command, given, cause):
    models = {"denoiser": model_path, "filling": brief, "unet": CRYOCARE / "tiny_depth2.tar.gz"}
    given = {name: models[value] if name == "model" else value for name, value in given.items()}
    even, odd = write_pair(tmp_path)
    code, said = run(command, even=even, odd=odd, output=tmp_path / "out", **given)
    assert code != 0
    assert cause in said
    assert not list(tmp_path.glob("out/*.mrc"))


def test_the_ctf_needs_a_voxel_size(model_path, tmp_path):
    with pytest.raises(emrestore.UserError, match="--voxel-size-angstrom"):
        emrestore.denoise(
            *write_pair(tmp_path, voxel_size=0), tmp_path, model=model_path, defocus_um=3
        )
