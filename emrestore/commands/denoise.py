"""`emrestore denoise`, and the training and prediction that `emrestore dewedge` shares."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from emrestore import __version__
from emrestore.bindings.mrc.volume import MrcVolume
from emrestore.commands import denoise_images
from emrestore.commands.batch import Item, at_end, fingerprint, run_items
from emrestore.commands.half_tomograms import half_tomograms, is_for_images, series_inputs
from emrestore.commands.imaging import check_defocus_file, with_ctfs
from emrestore.commands.inputs import load_model, model_digest, open_halves
from emrestore.commands.model_items import in_folder, ready_model
from emrestore.commands.progress import Meter, log
from emrestore.commands.reconstruct import check_one_file
from emrestore.commands.star_results import StarResults
from emrestore.commands.train import Training, input_files
from emrestore.contract.errors import UserError
from emrestore.contract.jobs import Outcome
from emrestore.contract.options.denoising import DenoiseOptions, RestoringOptions
from emrestore.contract.pairing import PairPaths
from emrestore.contract.plots import snr_text, wedge_text
from emrestore.contract.volumes import box_shape
from emrestore.io.atomic import write_bytes
from emrestore.io.volumes import write_like

if TYPE_CHECKING:
    from emrestore.learning.model import Model
    from emrestore.learning.prediction import Predictor


#: Gives further figures of a pair's result.
Check = Callable[[PairPaths, Path], dict[str, Any]]


def run(options: DenoiseOptions, outcome: Outcome) -> None:
    """Train unless there is a model to apply, then denoise each pair."""
    if not is_for_images(options):
        check_defocus_file(options)
        restore_all(half_tomograms(options, outcome), "denoised", options, outcome)
    elif options.has_defocus:
        raise UserError("The CTF is corrected only in tomograms that are made from two halves.")
    else:
        denoise_images.denoise(options, outcome)


def restore_all(
    pairs: Sequence[PairPaths],
    ending: str,
    options: RestoringOptions,
    outcome: Outcome,
    check: Check | None = None,
) -> None:
    """Write each pair's result as `NAME_ending.mrc`, or the only one as `--output`."""
    star, output = StarResults(series_inputs(options), options), options.destination
    is_file = check_one_file(output, len(pairs))
    results = [output] if is_file else [output / f"{pair.name}_{ending}.mrc" for pair in pairs]
    denoise_pairs(with_ctfs(pairs, options), results, options, outcome, check)
    if not (is_file or check):
        at_end(star.write_records)


def denoise_pairs(
    pairs: Sequence[PairPaths],
    results: Sequence[Path],
    options: RestoringOptions,
    outcome: Outcome,
    check: Check | None = None,
) -> None:
    """Write each pair's result, after any training. A new model goes beside the first."""
    prefix = f"{results[0].stem}_" if results[0] == options.destination else ""
    in_loss = options.ctf_is_in_loss
    taught = [p if in_loss else replace(p, imaging=replace(p.imaging, ctf=None)) for p in pairs]
    training = Training(taught, options, in_folder(results[0].parent, prefix))
    items = partial(_items, pairs, results)
    model_path = ready_model(training, options, input_files(pairs), items, outcome)
    denoiser = _Denoiser(model_path, options, check)
    both = zip(pairs, items(model_digest(model_path)), strict=True)
    outcome.items += run_items((item, partial(denoiser.denoise, pair, item)) for pair, item in both)


def _items(pairs: Sequence[PairPaths], results: Sequence[Path], model: str | None) -> list[Item]:
    return [
        Item(
            pair.name,
            result.with_suffix(".result.json"),
            {"result": result, "report": result.with_suffix(".report.png")},
            {
                "halves": fingerprint([pair.even, pair.odd]),
                "imaging": asdict(pair.imaging),
                "model": model,
            },
        )
        for pair, result in zip(pairs, results, strict=True)
    ]


class _Denoiser:
    """Applies one model to pair after pair. torch is loaded only for a pair that needs it."""

    def __init__(self, model_path: Path, options: RestoringOptions, check: Check | None) -> None:
        self._model_path, self._options, self._check = model_path, options, check

    @cached_property
    def _model(self) -> "Model":
        return load_model(self._model_path)

    def denoise(self, paths: PairPaths, item: Item) -> dict[str, Any]:
        """Write one result and its report, and give its figures."""
        halves = open_halves(replace(paths, mask=None), self._options)
        from emrestore.commands.restoring import prepare
        from emrestore.learning.devices import describe_device
        from emrestore.quality.report import report_png

        model, result = self._model, item.outputs["result"]
        predictor, measure = prepare(halves, model, self._options)
        with Meter(f"Denoising {paths.name} on {describe_device(predictor.device)}") as meter:
            write_like(result, _metered(predictor, meter), MrcVolume(paths.even), _label(paths))
        figures = measure() | (self._check(paths, result) if self._check else {})
        if model.info.wedge:
            figures["summary"] = wedge_text(figures)
        both = halves.even, halves.odd
        png = report_png(paths.name, both, MrcVolume(result), figures, model.info.curve)
        write_bytes(item.outputs["report"], png)
        summary = figures.get("summary") or snr_text(figures)
        log.info("Wrote %s, on %s. %s.", result, figures["device"], summary)
        return figures


def _label(paths: PairPaths) -> str:
    fills, ctf = paths.imaging.tilt_range_deg, ", CTF corrected" * bool(paths.imaging.ctf)
    if fills:
        return f"emrestore {__version__}: missing wedge inferred{ctf}. Not for averaging."
    return f"emrestore {__version__}: denoised{ctf}. Not for subtomogram averaging."


def _metered(predictor: "Predictor", meter: Meter) -> Iterator[Any]:
    done = 0
    for box, values in predictor.restore():
        yield box, values
        done += math.prod(box_shape(box))
        meter.update(done / math.prod(predictor.pair.shape))
