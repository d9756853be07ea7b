"""`emrestore demo`."""

from emrestore.bindings.mrc.volume import MrcVolume, read_array
from emrestore.commands import denoise, simulate
from emrestore.commands.progress import tell
from emrestore.contract.jobs import Outcome
from emrestore.contract.options.denoising import DenoiseOptions
from emrestore.contract.options.simulation import DemoOptions, SimulateOptions


def run(options: DemoOptions, outcome: Outcome) -> None:
    """Simulate a pair, denoise it, and score the result against the truth."""
    folder, overwrite = options.destination, options.overwrite
    simulate.run(SimulateOptions(output=folder, overwrite=overwrite), outcome)
    if outcome.problems:
        return
    denoising = DenoiseOptions(
        even=(folder / "scene_even.mrc",),
        odd=(folder / "scene_odd.mrc",),
        output=folder,
        overwrite=overwrite,
        device=options.device,
        train_seconds=options.train_seconds,
    )
    denoise.run(denoising, outcome)
    if outcome.problems:
        return
    from emrestore.quality.snr import true_snr_db

    scene, result = outcome.items
    volumes = (MrcVolume(folder / f"scene_{role}.mrc") for role in ("denoised", "truth"))
    before, after = scene.figures["true_snr_db"], true_snr_db(*map(read_array, volumes))
    tell(f"Against the truth: {before:.1f} dB before, {after:.1f} dB after.")
    tell(f"Gain: {after - before:.1f} dB")
    tell(f"Picture: {result.outputs['report']}")
