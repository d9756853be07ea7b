import io
import json
import pickle
import tarfile

import mrcfile
import numpy as np
import pytest
import torch
from helpers import CRYOCARE, scene

import emrestore
from emrestore.io.models import read_tensors, write_tensors

HALVES = CRYOCARE / "even.mrc", CRYOCARE / "odd.mrc"


def repacked(path, **changes):
    """Copy the depth 2 archive, with some members replaced, or dropped if None."""
    with tarfile.open(CRYOCARE / "tiny_depth2.tar.gz") as old, tarfile.open(path, "w:gz") as new:
        for member in filter(tarfile.TarInfo.isfile, old):
            key = member.name.split("/")[-1].split(".")[0]
            content = old.extractfile(member).read()
            if (change := changes.get(key, content)) is not None:
                if isinstance(change, dict):
                    change = json.dumps(json.loads(content) | change).encode()
                member.size, member.name = len(change), "../" + member.name
                new.addfile(member, io.BytesIO(change))
    return path


@pytest.mark.parametrize("depth", [2, 3])
def test_cryocare_models_reproduce_cryocare(tmp_path, depth):
    model = CRYOCARE / f"tiny_depth{depth}.tar.gz"
    emrestore.denoise(*HALVES, tmp_path / "out.mrc", model=model)
    expected = mrcfile.read(CRYOCARE / f"cryocare_output_depth{depth}.mrc")
    assert np.abs(mrcfile.read(tmp_path / "out.mrc") - expected).max() < 1e-4


def test_a_cryocare_model_leaves_no_zero_planes_at_odd_sizes():
    even, odd = (mrcfile.read(half)[:41, :58, :51] for half in HALVES)
    result = emrestore.denoise_arrays(even, odd, model=CRYOCARE / "tiny_depth3.tar.gz").volume
    expected = mrcfile.read(CRYOCARE / "cryocare_output_depth3.mrc")[:41, :58, :51]
    for last in (np.s_[-1], np.s_[:, -1], np.s_[:, :, -1]):
        assert np.corrcoef(result[last].ravel(), expected[last].ravel())[0, 1] > 0.8


def test_a_cryocare_model_is_not_fed_values_that_it_never_saw():
    even, odd = (1000 * mrcfile.read(half) + 30_000 for half in HALVES)
    result = emrestore.denoise_arrays(even, odd, model=CRYOCARE / "tiny_depth2.tar.gz")
    expected = mrcfile.read(CRYOCARE / "cryocare_output_depth2.mrc")
    assert np.std((result.volume - 30_000) / 1000 - expected) < 0.1 * expected.std()
    assert any("scaled" in note for note in result.figures["notes"])


def test_the_pickle_is_not_opened_and_nothing_is_extracted(tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "opened").touch, ()

    archive = repacked(tmp_path / "m.tar.gz", history=pickle.dumps(Marker()), weights_best=None)
    assert emrestore.load_model(archive).info.architecture["depth"] == 2
    assert list(tmp_path.iterdir()) == [archive]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"norm": None}, "lacks norm.json"),
        ({"norm": {"std": float("inf")}}, "training failed"),
        ({"config": {"probabilistic": True}}, "probabilistic = True"),
        ({"config": {"unet_n_depth": 3}}, "do not fit its architecture"),
        ({"config": {"unet_n_first": 10**9}}, "outside the limits"),
        ({"weights_best": b"junk"}, "cannot be read as a cryoCARE model"),
    ],
)
def test_unsound_archives_are_refused(tmp_path, changes, message):
    with pytest.raises(emrestore.UserError, match=message):
        emrestore.load_model(repacked(tmp_path / "m.tar.gz", **changes))


def test_a_saved_model_gives_the_same_result(model, model_path):
    results = [emrestore.denoise_arrays(*scene()[:2], model=m).volume for m in (model, model_path)]
    assert np.array_equal(*results)
    with pytest.raises(emrestore.UserError, match="exists"):
        emrestore.save_model(model, model_path)


def test_unsound_model_files_are_refused(model_path, tmp_path):
    weights, header = read_tensors(model_path)
    cases = {
        "NaN": ({k: v * torch.nan for k, v in weights.items()}, header),
        "Upgrade emrestore": (weights, header | {"format_version": 99}),
        "cannot be used": (weights, header | {"architecture": {"name": "other"}}),
    }
    for message, content in cases.items():
        write_tensors(tmp_path / "m.safetensors", *content)
        with pytest.raises(emrestore.UserError, match=message):
            emrestore.load_model(tmp_path / "m.safetensors")
