"""The half tomograms of a run: given, listed by RELION, or reconstructed."""

from collections.abc import Sequence
from pathlib import Path

from emrestore.bindings import relion
from emrestore.commands import denoise_images
from emrestore.commands.batch import run_first
from emrestore.commands.inputs import model_digest
from emrestore.commands.reconstruct import VOLUME_ENDINGS, check_one_file, reconstructions
from emrestore.commands.series import find_series, has_its_angles, sort_out, within_tilt
from emrestore.contract.errors import Problems, UserError
from emrestore.contract.jobs import Outcome
from emrestore.contract.options.denoising import LearningOptions, TrainOptions
from emrestore.contract.options.tomography import TomogramOptions
from emrestore.contract.pairing import PairPaths, find_volumes, pair_halves, with_masks


def is_for_images(options: TrainOptions) -> bool:
    """Tell a run on images, stacks or single volumes from one on half tomograms."""
    asks_for_tomograms = options.thickness or options.bin or options.xf
    if options.even and (asks_for_tomograms or options.angles) and options.method == "auto":
        return False
    if not (denoise_images.takes(options) or (options.input and not series_inputs(options))):
        return False
    if asks_for_tomograms:
        raise UserError(
            "--thickness, --bin and --xf are for reconstructing a tilt series, but the inputs, "
            "the method or the model are for images."
        )
    return True


def series_inputs(options: LearningOptions) -> list[Path]:
    """List the tilt series that `--input` stands for. They are not mixed with other things."""
    kind = "tilt-series" if _asks_for_series(options) else options.kind
    series, rest = sort_out(options.input, kind)
    if series and rest:
        raise UserError(
            f"{series[0]} is a tilt series but {rest[0]} is not, or does not exist. "
            "Give them to separate commands."
        )
    return series


def half_tomograms(options: LearningOptions, outcome: Outcome) -> list[PairPaths]:
    """Give the pairs. Those of tilt series are made first, and their failures go to `outcome`."""
    if isinstance(options, TrainOptions):
        _refuse_image_options(options)
    inputs = series_inputs(options)
    if not inputs:
        pairs = pair_halves(options.even, options.odd, [])
        has_angles = options.kind == "auto" and all(has_its_angles(pair.even) for pair in pairs)
        if not (_asks_for_series(options) or has_angles):
            return given_tomograms(options)
    problems = Problems()
    masks = find_volumes(options.mask, "--mask", problems)
    problems.raise_any()
    if options.model:
        model_digest(options.model)
    pairs = made_by_relion(inputs, options) or _reconstructed(inputs, options, outcome)
    pairs = with_masks(pairs, masks, problems)
    problems.raise_any()
    return pairs


def given_tomograms(options: LearningOptions) -> list[PairPaths]:
    """Pair `--even` and `--odd` as tomograms."""
    pairs = pair_halves(options.even, options.odd, options.mask)
    if options.only(TomogramOptions) != TomogramOptions():
        raise UserError(
            f"{pairs[0].even} is taken for a tomogram, which cannot be binned, filtered or split "
            "here. If it is a tilt series, give --angles and --thickness."
        )
    return pairs


def _refuse_image_options(options: TrainOptions) -> None:
    problems = Problems()
    for given, name in (
        (options.masking != "auto", "--masking"),
        (options.blind_spot != "auto", "--blind-spot"),
        (options.data_bar_rows, "--data-bar-rows"),
        (options.result_type == "same", "--result-type same"),
    ):
        if given:
            problems.add(f"{name} is for images and single volumes, not for half tomograms.")
    if options.pixel_size_nm:
        problems.add("--pixel-size-nm is for images. Half tomograms take --voxel-size-angstrom.")
    problems.raise_any()


def _asks_for_series(options: LearningOptions) -> bool:
    return bool(options.kind == "tilt-series" or options.angles or options.thickness)


def made_by_relion(inputs: Sequence[Path], options: LearningOptions) -> list[PairPaths]:
    """Give the halves that a tomograms.star lists, if it has all and they will do as they are."""
    is_changed = options.only(TomogramOptions) != TomogramOptions() or _tilt_limit(options)
    if is_changed or {path.suffix for path in inputs} != {".star"}:
        return []
    rows = [row for star in inputs for row in relion.read_tomograms(star).items()]
    pairs = {name: pair for name, row in rows if (pair := relion.half_tomograms(name, row))}
    return list(pairs.values()) if len(pairs) == len(rows) else []


def _tilt_limit(options: LearningOptions) -> float | None:
    return getattr(options, "withhold_beyond", None)


def _reconstructed(
    inputs: Sequence[Path], options: LearningOptions, outcome: Outcome
) -> list[PairPaths]:
    found = find_series(inputs, options.even, options.odd, options)
    found = [within_tilt(series, _tilt_limit(options)) for series in found]
    for series in found:
        if options.split == "none" and not (series.halves or series.earlier_split):
            raise UserError(f"{series.source} has no even and odd frames. Choose another --split.")
    check_one_file(options.destination, len(found))
    output = options.destination
    is_file = output.suffix.lower() in (*VOLUME_ENDINGS, ".safetensors")
    folder = output.with_name(f"{output.stem}_halves") if is_file else output / "halves"
    places = [{h: folder / f"{s.name}_{h}_rec.mrc" for h in ("even", "odd")} for s in found]
    trains = options.model is None or getattr(options, "fine_tune", True)
    records = run_first(reconstructions(found, places, options), for_training=trains)
    failed = [record for record in records if record.status != "done"]
    if len(failed) == len(records):
        raise UserError("\n".join(Outcome(failed).problems))
    outcome.items += failed
    done = {record.name for record in records if record.status == "done"}
    return [
        PairPaths(series.name, place["even"], place["odd"])
        for series, place in zip(found, places, strict=True)
        if series.name in done
    ]
