import mrcfile
import numpy as np
import pytest
import torch
from helpers import CRYOCARE, scene, write_pair
from tilt_scenes import write_project

import emrestore
from emrestore.contract.geometry import TiltGeometry
from emrestore.learning import devices
from emrestore.quality.snr import true_snr_db
from emrestore.tomography import reconstruction
from emrestore.tomography.projection import Projector

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("preset", ["default", "cryocare"])
def test_training_in_mixed_precision(preset, dtype, monkeypatch):
    monkeypatch.setattr(devices, "training_dtype", lambda *_: dtype)
    even, odd, truth = scene((64, 128, 128))
    settings = {"preset": preset, "steps": 500, "patch": 32, "batch": 4}
    result = emrestore.denoise_arrays(even, odd, device="cuda", **settings)
    assert true_snr_db(result.volume, truth) > true_snr_db((even + odd) / 2, truth) + 5


def test_prediction_and_its_figure_agree_with_the_cpu(model):
    even, odd, _ = scene((64, 200, 192))
    cpu, gpu = (emrestore.denoise_arrays(even, odd, model=model, device=d) for d in ("cpu", "cuda"))
    assert np.std(cpu.volume - gpu.volume) < 5e-3 * cpu.volume.std()
    assert gpu.figures["snr"]["after"] == pytest.approx(cpu.figures["snr"]["after"], abs=0.05)


def test_cryocare_models_are_reproduced():
    even, odd = (mrcfile.read(CRYOCARE / f"{half}.mrc") for half in ("even", "odd"))
    result = emrestore.denoise_arrays(
        even, odd, model=CRYOCARE / "tiny_depth3.tar.gz", device="cuda"
    )
    expected = mrcfile.read(CRYOCARE / "cryocare_output_depth3.mrc")
    assert np.abs(result.volume - expected).max() < 1e-4


def test_a_real_shortage_of_memory_shrinks_the_tiles(model):
    even, odd = (np.tile(half, (3, 3, 3)) for half in scene((64, 128, 128))[:2])
    expected = emrestore.denoise_arrays(even, odd, model=model, device="cuda").volume
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(3e8 / torch.cuda.mem_get_info()[1])
    try:
        result = emrestore.denoise_arrays(even, odd, model=model, device="cuda", tile_memory_gb=50)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert np.std(result.volume - expected) < 5e-3 * expected.std()


def test_device_memory_does_not_grow_with_the_volume(model):
    peaks = []
    for copies in (1, 2):
        even, odd = (np.tile(half, (copies,) * 3) for half in scene((128, 128, 128))[:2])
        torch.cuda.reset_peak_memory_stats()
        emrestore.denoise_arrays(even, odd, model=model, device="cuda", tile_memory_gb=0.1)
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[1] < 2 * peaks[0]


def test_the_projector_agrees_with_the_cpu():
    volume = torch.tensor(scene().truth)
    projector = Projector(TiltGeometry.single_axis((-50.0, 0.0, 33.0), volume.shape))
    assert torch.allclose(
        projector.project(volume.cuda()).cpu(), projector.project(volume), atol=1e-3
    )


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_a_transformer_from_the_gpu_reconstructs_as_on_the_cpu(preset, tmp_path):
    write_project(tmp_path, noise=3)
    model, settings = tmp_path / "m.safetensors", {"steps": 5, "patch": 32, "preset": preset}
    emrestore.fit_train(output=model, angles=tmp_path / "TS.tlt", device="cuda", **settings)
    for device in ("cpu", "cuda"):
        emrestore.fit_reconstruct(tmp_path, tmp_path / f"{device}.mrc", model=model, device=device)
    on_cpu, on_gpu = (mrcfile.read(tmp_path / f"{device}.mrc") for device in ("cpu", "cuda"))
    assert (on_cpu - on_gpu).std() < 0.02 * on_cpu.std()


@pytest.mark.parametrize("tilt", ["", "XAXISTILT 5\nLOG 0"])
def test_reconstruction_agrees_with_the_cpu(tilt, tmp_path, monkeypatch):
    monkeypatch.setattr(reconstruction, "_ALWAYS_EXACT", 0)
    write_project(tmp_path, tilt, noise=3)
    for device in ("cpu", "cuda"):
        emrestore.reconstruct(tmp_path, tmp_path / f"{device}.mrc", device=device, split="pixels")
    on_cpu, on_gpu = (mrcfile.read(tmp_path / f"{device}_odd.mrc") for device in ("cpu", "cuda"))
    assert abs(on_cpu - on_gpu).max() < 0.01 * on_cpu.std()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_two_gpus_train_together_and_share_the_items(tmp_path):
    even, odd, truth = pair = scene((64, 128, 128))
    for name in "ABCD":
        write_pair(tmp_path, name, pair)
    outcome = emrestore.denoise(tmp_path, tmp_path, tmp_path / "out", steps=500, device="cuda:0,1")
    assert outcome.model.figures["ranks"] == 2
    for name in "ABCD":
        result = mrcfile.read(tmp_path / f"out/{name}_denoised.mrc")
        assert true_snr_db(result, truth) > true_snr_db((even + odd) / 2, truth) + 5


def test_a_segmenter_from_the_gpu_and_diffusion_agree_with_the_cpu():
    even, _, truth = scene((64, 128, 128))
    labels = 1 + (truth < -1)
    gpu = emrestore.segment_image(truth, labels, volume=True, steps=300, device="cuda")
    assert (gpu.mask == labels).mean() > 0.9
    cpu = emrestore.segment_image(truth, model=gpu.model, device="cpu")
    assert (cpu.mask != gpu.mask).mean() < 1e-3
    on_cpu, on_gpu = (emrestore.filter_image(even, volume=True, device=d) for d in ("cpu", "cuda"))
    assert (on_cpu - on_gpu).std() < 1e-3 * on_cpu.std()


def test_a_wedge_model_from_the_gpu_fills_as_on_the_cpu():
    given = {"tilt_range": (-60, 60), "defocus_um": 3, "voxel_size_angstrom": 14.0}
    on_gpu = emrestore.dewedge_arrays(*scene()[:2], device="cuda", steps=30, batch=4, **given)
    on_cpu = emrestore.dewedge_arrays(*scene()[:2], device="cpu", model=on_gpu.model, **given)
    assert (on_cpu.volume - on_gpu.volume).std() < 0.02 * on_cpu.volume.std()
