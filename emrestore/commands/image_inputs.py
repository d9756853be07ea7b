"""Opening the files of `denoise` and `train` as scenes, with the checks that need only headers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from emrestore.bindings.imod.settings import check_count
from emrestore.bindings.imod.tables import read_angles
from emrestore.commands.image_files import open_inputs
from emrestore.commands.progress import log
from emrestore.commands.scenes import Named, Pairing, Scene
from emrestore.commands.series import angles_beside
from emrestore.contract import image_names
from emrestore.contract.checks import sizes_agree
from emrestore.contract.errors import Problems, UserError
from emrestore.contract.options.denoising import TrainOptions
from emrestore.contract.options.training import MaskingOptions
from emrestore.contract.pairing import pair_halves
from emrestore.contract.targets import find_owners
from emrestore.io.images import Image


@dataclass(frozen=True)
class Input:
    """A scene, the image whose format its result takes, and the other files that it reads."""

    scene: Scene
    image: Image
    partners: Sequence[Path] = ()


def pairing_of(options: TrainOptions) -> Pairing:
    """Tell what a model is to learn from, and refuse options that do not go with that."""
    problems = Problems()
    if options.mask:
        problems.add("--mask is for half tomograms. Crop images instead.")
    if options.target and options.even:
        problems.add("--target goes with --input, not with --even and --odd.")
    if options.method != "auto" and (options.target or options.even):
        problems.add(f"--method {options.method} learns from --input alone.")
    paired = options.target or options.even or options.method == "neighbours"
    if paired and options.only(MaskingOptions) != MaskingOptions():
        problems.add("--masking and --blind-spot are for Noise2Void, which takes --input alone.")
    problems.raise_any()
    if options.method == "neighbours":
        return "neighbours"
    return "halves" if options.even else "targets" if options.target else "alone"


def open_scenes(options: TrainOptions) -> list[Input]:
    """Open and pair all the inputs."""
    pairing = pairing_of(options)
    if options.kind == "movie":
        raise UserError(
            "Movies are denoised through their halves. Make those with emrestore halves, and give "
            "them as --even and --odd."
        )
    if pairing == "halves":
        return _open_halves(options)
    images = open_inputs(
        options.input, "--input", options, options.kind if pairing == "alone" else "images"
    )
    targets = _targets(images, options) if options.target else [[] for _ in images]
    problems, inputs = Problems(), []
    for image, own in zip(images, targets, strict=True):
        with problems.gather():
            if pairing == "neighbours" and image.shape[0] < 2:
                raise UserError(f"--method neighbours needs stacks, and {image.path} is one image.")
            angles = _angles_file(image, options) if options.method != "auto" else None
            scene = Scene(
                image,
                str(image.path),
                is_volume=image.kind == "volume" and not angles,
                pixel_size_angstrom=options.voxel_size_angstrom or image.pixel_size_angstrom,
                targets=tuple(Named(target, str(target.path)) for target in own),
                order=_order(image, angles) if angles and pairing == "neighbours" else None,
            )
            inputs.append(Input(scene, image, [*(t.path for t in own), *filter(None, [angles])]))
    problems.raise_any()
    return inputs


def _open_halves(options: TrainOptions) -> list[Input]:
    problems, inputs = Problems(), []
    for pair in pair_halves(options.even, options.odd, (), image_names.IMAGE_ENDING):
        with problems.gather():
            if pair.even.samefile(pair.odd):
                raise UserError(f"{pair.even} and {pair.odd} are the same file. Give two halves.")
            even, odd = (open_inputs([path], "--even", options, "images")[0] for path in pair.files)
            _check_same_size(even, odd)
            even.name = pair.name
            size = options.voxel_size_angstrom or even.pixel_size_angstrom
            scene = Scene(
                even, str(pair.even), pixel_size_angstrom=size, odd=Named(odd, str(pair.odd))
            )
            inputs.append(Input(scene, even, [pair.odd]))
    problems.raise_any()
    return inputs


def _targets(images: Sequence[Image], options: TrainOptions) -> list[list[Image]]:
    """Give each input its slow scans. Repeats differ in a number at the end of their names."""
    targets = open_inputs(options.target, "--target", options, "images")
    owners = find_owners([target.name for target in targets], [image.name for image in images])
    problems, found = Problems(), list[list[Image]]([] for _ in images)
    for target, index in zip(targets, owners, strict=True):
        with problems.gather():
            if index is None:
                raise UserError(image_names.no_partner(target.name, ("--target", "--input")))
            if target.path.samefile(images[index].path):
                raise UserError(f"{target.path} is both an --input and its own --target.")
            _check_same_size(images[index], target)
            found[index].append(target)
    problems.raise_any()
    if alone := [image.path for image, own in zip(images, found) if not own]:
        log.info(
            "Inputs without a target are not trained on: %d, such as %s.", len(alone), alone[0]
        )
    return found


def _check_same_size(first: Image, second: Image) -> None:
    sizes = [image.pixel_size_angstrom for image in (first, second) if image.pixel_size_angstrom]
    if sizes and not sizes_agree(sizes, 1.01):
        raise UserError(
            f"{first.path} has pixels of {sizes[0]:g} Å but {second.path} has {sizes[1]:g} Å. "
            "Give images at one magnification or, if a file is wrong, --pixel-size-nm."
        )


def _angles_file(image: Image, options: TrainOptions) -> Path | None:
    if options.angles or image.shape[0] == 1:
        return options.angles
    return angles_beside(image.path)


def _order(image: Image, path: Path) -> tuple[int, ...]:
    angles = read_angles(path)
    check_count(path, len(angles), image.path, image.shape[0])
    return tuple(angles.argsort(kind="stable").tolist())
