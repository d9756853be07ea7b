"""Files in the formats of 0.1.0 still open, and still mean the same."""

import numpy as np
import pytest
from frozen_files import FROZEN, MODELS, applied

import emrestore


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_the_result_that_it_gave(name, tmp_path):
    expected = np.loadtxt(FROZEN / f"{name}.txt")
    assert expected.std() > 0
    is_same = np.abs(applied(name, tmp_path) - expected) < 1e-3 * expected.std()
    # Another processor may decide a tie between two classes otherwise.
    assert is_same.mean() >= (0.99 if name == "segment" else 1)


def test_a_psf_file_gives_the_blur_and_the_noise_of_its_scene(tmp_path):
    psf = FROZEN / "psf.json"
    outcome = emrestore.deconvolve(
        FROZEN / "image.tif", tmp_path, psf=psf, noise=psf, pixel_size_nm=8, report=False
    )
    figures = outcome.items[0].figures
    # The scene had pixels of 4 nm.
    blur = {"major": 1.18, "minor": 0.78, "angle_deg": 10}
    assert figures["blur"] == pytest.approx(blur, rel=0.1)
    assert figures["noise"]["along"][0] == pytest.approx(0.3, abs=0.03)
