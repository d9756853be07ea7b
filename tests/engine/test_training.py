import json
import math
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from helpers import CRYOCARE, random_network, record, scene, surveyed, write_pair
from hypothesis import given
from hypothesis import strategies as st

import emrestore
from emrestore.commands.progress import Meter
from emrestore.contract.options.training import TrainingOptions
from emrestore.learning import devices
from emrestore.learning.methods.cryocare import Published, Recorrupted, choose_method
from emrestore.learning.optimisers import Muon, halved_on_plateaus
from emrestore.learning.pairs import held_out_rows, training_rows
from emrestore.learning.patches import Patches, wedge_keeping_flip
from emrestore.learning.training import Trainer
from emrestore.quality.snr import true_snr_db

CPU = torch.device("cpu")
QUICK = {"patch": 16, "batch": 2, "device": "cpu"}


def trainer_for(**options):
    pair = surveyed(*scene()[:2])
    method = choose_method([pair], TrainingOptions(patch=16, batch=2, **options), CPU, None)
    return Trainer(method, method.budget(), CPU)


def same_weights(first, second):
    return all(map(torch.equal, first.parameters(), second.parameters()))


@given(st.tuples(*[st.integers(1, 3000)] * 3))
def test_every_row_is_for_training_or_held_out(shape):
    held_out = [i for rows in held_out_rows(shape) for i in range(rows.start, rows.stop)]
    training = [i for rows in training_rows(shape) for i in range(rows.start, rows.stop)]
    assert sorted(held_out + training) in (list(range(shape[0])), list(range(shape[1])))
    assert len(held_out) <= len(training) / 3


def test_training_never_reads_a_held_out_voxel():
    class Watched:
        def __init__(self, array):
            self.array, self.shape, self.seen = array, array.shape, np.zeros(array.shape, bool)

        def __getitem__(self, box):
            self.seen[box] = True
            return self.array[box]

    even, odd = (Watched(half) for half in scene((16, 200, 48))[:2])
    pair = surveyed(even, odd)
    even.seen[:] = False
    Patches([pair], (32,) * 3, 4, held_out=False).draw(200, np.random.default_rng(0))
    assert not any(even.seen[:, rows].any() for rows in held_out_rows(even.shape))
    assert all(even.seen[:, rows].all() for rows in training_rows(even.shape))


@pytest.mark.parametrize("by", ["mask", "padding"])
def test_patches_come_from_the_specimen(by):
    even, odd = (half.copy() for half in scene((64, 128, 128))[:2])
    inside = np.zeros(even.shape, bool)
    inside[40:56, :, 30:90] = True
    even[~inside] = odd[~inside] = 0 if by == "padding" else 50
    if by == "mask":
        even, odd = (
            h + np.random.default_rng(i).normal(size=h.shape) for i, h in enumerate((even, odd))
        )
    pair = surveyed(even, odd, inside if by == "mask" else None, trust=True)
    patches = Patches([pair], (16,) * 3, 4, held_out=False).draw(60, np.random.default_rng(0))
    values, weight = patches[:, 0] * pair.levels[0].std + pair.levels[0].mean, patches[:, 2]
    assert weight.mean() > 0.5
    assert weight.flatten(1).any(dim=1).all()
    assert values[weight > 0].abs().max() < 25
    assert values[weight > 0].abs().min() > 0


def test_flips_are_the_group_that_keeps_the_wedge():
    rng = np.random.default_rng(0)
    drawn = {tuple(wedge_keeping_flip(frozenset({1}), rng)) for _ in range(60)}
    assert drawn == {(), (1,), (0, 2), (0, 1, 2)}


@pytest.mark.parametrize("preset", ["default", "cryocare"])
def test_a_seed_repeats_exactly_and_a_resumed_run_equals_an_unbroken_one(preset):
    unbroken, broken, resumed = (trainer_for(steps=12, preset=preset) for _ in range(3))
    other = trainer_for(steps=12, preset=preset, seed=1)
    for _ in zip(range(5), broken.run()):
        pass
    tensors, values = broken.state()
    resumed.resume({k: v.contiguous() for k, v in tensors.items()}, json.loads(json.dumps(values)))
    for trainer in (unbroken, resumed, other):
        assert [progress.step for progress in trainer.run()][-1] == 12
    assert same_weights(unbroken.method.network, resumed.method.network)
    assert unbroken.curve == resumed.curve
    assert not same_weights(unbroken.method.network, other.method.network)


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_command_resumes_to_the_same_bytes(tmp_path, number):
    even, odd = write_pair(tmp_path)
    command = [sys.executable, "-m", "emrestore", "denoise", "--even", even, "--odd", odd]
    command += ["--steps", "900", "--patch", "16", "--device", "cpu", "--output"]
    with subprocess.Popen([*command, tmp_path / "killed"]) as process:
        while not (tmp_path / "killed/model.checkpoint").exists():
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(number)
    assert not (tmp_path / "killed/model.safetensors").exists()
    again = subprocess.run([*command, tmp_path / "killed"], capture_output=True, text=True)
    assert "Resuming from step" in again.stderr
    subprocess.run([*command, tmp_path / "unbroken"], check=True)
    for name in ("model.safetensors", "progress.jsonl", "TS_denoised.mrc"):
        assert (tmp_path / "killed" / name).read_bytes() == (
            tmp_path / "unbroken" / name
        ).read_bytes()
    assert not (tmp_path / "killed/model.checkpoint").exists()


def test_a_batch_that_does_not_fit_is_split_with_the_same_gradient(monkeypatch):
    monkeypatch.setattr(devices, "training_dtype", lambda *_: torch.float32)
    roomy, tight = trainer_for(steps=2), trainer_for(steps=2)
    loss = tight.method.loss

    def small_loss(samples, fraction):
        if len(samples) > 1:
            raise torch.OutOfMemoryError
        return loss(samples, fraction)

    tight.method.loss = small_loss
    next(roomy.run()), next(tight.run())
    for one, other in zip(roomy.method.network.parameters(), tight.method.network.parameters()):
        assert torch.allclose(one.grad, other.grad, atol=1e-6)


def test_divergence_is_an_error_and_not_a_model():
    trainer = trainer_for(steps=3)
    trainer.method.rate = lambda *_: math.inf
    with pytest.raises(emrestore.UserError, match="diverged"):
        list(trainer.run())


def test_the_loss_estimates_the_true_error():
    even, odd, truth = scene((64, 128, 128))
    pair = surveyed(even, odd)
    method = Recorrupted([pair], TrainingOptions(), CPU, None)
    method.network = lambda volumes: 0.3 * volumes
    halves = pair.read(tuple(slice(0, n) for n in pair.shape))[0]
    signal_ = (torch.tensor(truth) - pair.level.mean) / pair.level.std
    samples = torch.cat([halves, torch.ones_like(halves[:1])])[None]
    expected = float((0.3 * halves - signal_).square().mean())
    assert float(method.loss(samples, 0)) == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(("depth", "parameters"), [(3, 1_024_017), (2, 249_553)])
def test_the_published_network_has_its_published_size(depth, parameters):
    network = random_network(**Published.architecture | {"depth": depth})
    assert sum(p.numel() for p in network.parameters()) == parameters


def test_the_published_recipe():
    method = Published([surveyed(*scene()[:2])], TrainingOptions(preset="cryocare"), CPU, None)
    assert (method.options.patch, method.options.batch, method.budget().steps) == (72, 16, 20_000)
    assert method.optimisers()[0].defaults["lr"] == 4e-4
    assert [halved_on_plateaus([1] + [2] * n) for n in (9, 10, 19, 20)] == [1, 0.5, 0.5, 0.25]


@pytest.mark.parametrize("shape", [(12, 40), (40, 12)])
def test_muon_agrees_with_torch_on_a_matrix(shape):
    generator = torch.Generator().manual_seed(0)
    ours, theirs = torch.zeros(shape), torch.zeros(shape)
    optimisers = Muon([ours], 0.1, 0.1), torch.optim.Muon([theirs], 0.1, 0.1)
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn(shape, generator=generator)
        for optimiser in optimisers:
            optimiser.step()
    assert (ours - theirs).norm() < 0.05 * theirs.norm()


def test_fine_tuning_starts_from_the_model_and_leaves_it_alone(model):
    even, odd, truth = scene(seed=4)
    before = [p.clone() for p in model.network.parameters()]
    tuned = emrestore.denoise_arrays(even, odd, model=model, fine_tune=True, steps=10, **QUICK)
    fresh = emrestore.denoise_arrays(even, odd, steps=10, from_scratch=True, **QUICK)
    assert true_snr_db(tuned.volume, truth) > true_snr_db(fresh.volume, truth) + 2
    assert not same_weights(tuned.model.network, model.network)
    assert all(map(torch.equal, before, model.network.parameters()))


def test_a_cryocare_model_can_be_fine_tuned(tmp_path):
    halves = CRYOCARE / "even.mrc", CRYOCARE / "odd.mrc"
    start, output = CRYOCARE / "tiny_depth2.tar.gz", tmp_path / "tuned.safetensors"
    emrestore.train(*halves, output, model=start, steps=2, **QUICK)
    figures = record(output)["figures"]
    assert (figures["options"]["preset"], figures["architecture"]["depth"]) == ("cryocare", 2)


def test_thin_and_thick_tomograms_train_together():
    pairs = [scene((20, 96, 80)), scene((48, 48, 48)), scene((8, 64, 64))]
    evens, odds, _ = zip(*pairs)
    model = emrestore.train_arrays(evens, odds, steps=80, patch=32, device="cpu")
    for even, odd, truth in pairs:
        result = emrestore.denoise_arrays(even, odd, model=model).volume
        assert true_snr_db(result, truth) > true_snr_db((even + odd) / 2, truth) + 2


@pytest.mark.long
def test_gold_beads_do_not_derail_training(model):
    even, odd, truth = scene((64, 128, 128), seed=50)
    gold = scene((64, 128, 128), seed=50, beads=6).truth
    gold = 150 * gold / np.abs(gold).max()
    settings = {"steps": 400, "patch": 24, "device": "cpu"}
    beaded = emrestore.denoise_arrays(even + gold, odd + gold, from_scratch=True, **settings)
    pretrained = emrestore.train_arrays(even + gold, odd + gold, **settings)
    test = scene(seed=5)
    scores = [
        true_snr_db(emrestore.denoise_arrays(*test[:2], model=one).volume, test.truth)
        # The first was trained alike, from scratch and without the gold.
        for one in (model, beaded.model, pretrained)
    ]
    assert scores[1] > scores[0] - 0.7
    assert scores[2] > scores[1]
    assert beaded.volume.min() == pytest.approx((truth + gold).min(), rel=0.1)


def test_progress_gives_the_time_left_and_shows_a_stall(capsys, monkeypatch):
    monkeypatch.setattr(Meter, "first_line_seconds", 0.02)
    lines = ""
    with Meter("Training on cpu") as meter:
        meter.update(0.25, "step 5", 90)
        while "no progress" not in lines:
            time.sleep(0.02)
            lines += capsys.readouterr().err
    assert "Training on cpu: 25%, step 5, 01:30 left" in lines


@pytest.mark.parametrize("planes", [4, 8, 12, 16])
def test_mixed_precision_gives_the_right_gradient_for_thin_patches(planes, monkeypatch):
    pair = surveyed(*(half[:planes] for half in scene()[:2]))

    def gradients():
        method = Recorrupted([pair], TrainingOptions(steps=9), CPU, None)
        next(Trainer(method, method.budget(), CPU).run())
        return [parameter.grad for parameter in method.network.parameters()]

    mixed = gradients()
    monkeypatch.setattr(devices, "training_dtype", lambda *_: torch.float32)
    assert all((a - b).norm() < 0.2 * b.norm() for a, b in zip(mixed, gradients()))
