"""Giving a RELION user their tomograms.star back, with our results in it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from emrestore.bindings import relion
from emrestore.commands.batch import identities
from emrestore.commands.progress import log
from emrestore.contract.errors import UserError
from emrestore.contract.jobs import Record
from emrestore.contract.options.base import OutputOptions
from emrestore.contract.text import read_text
from emrestore.io.atomic import write_bytes

_MARK = "# Written by emrestore"


def write_star(inputs: Sequence[Path], records: Sequence[Record], options: OutputOptions) -> None:
    """Write the rows that have results, if any input is a STAR file."""
    results = {
        record.name: {
            role: Path(path)
            for key, path in record.outputs.items()
            if (role := "denoised" if key == "result" else key) in relion.COLUMNS
        }
        for record in records
        if record.status == "done"
    }
    write_rows(inputs, results, options)


def write_rows(
    inputs: Sequence[Path], results: Mapping[str, Mapping[str, Path]], options: OutputOptions
) -> Path | None:
    """Write tomograms.star, with each name's tomograms by role. Only our own file is replaced."""
    stars = sorted({path for path in inputs if path.suffix.lower() == ".star"})
    rows = [
        relion.with_results(row, results[name])
        for star in stars
        for name, row in relion.read_tomograms(star).items()
        if name in results
    ]
    if not rows:
        return None
    path = options.destination
    path = path if path.suffix.lower() == ".star" else path / "tomograms.star"
    if identities([path]) & identities(stars):
        raise UserError(f"{path} is an input, and is never replaced. Choose another --output.")
    if path.exists() and not (options.overwrite or read_text(path).startswith(_MARK)):
        raise UserError(
            f"{path} exists. Add --overwrite to replace it, or choose another --output."
        )
    write_bytes(path, f"{_MARK}\n{relion.star_text(rows)}".encode(errors="surrogateescape"))
    log.info("Wrote %s", path)
    return path
