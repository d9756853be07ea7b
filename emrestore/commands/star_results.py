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


class StarResults:
    """The tomograms.star of a run. Without a STAR file among its inputs, it does nothing."""

    def __init__(self, inputs: Sequence[Path], options: OutputOptions) -> None:
        """Check the place. Only a file that we wrote is replaced unasked."""
        self._stars = sorted({path for path in inputs if path.suffix.lower() == ".star"})
        path = options.destination
        self.path = path = path if path.suffix.lower() == ".star" else path / "tomograms.star"
        if identities([path]) & identities(self._stars):
            raise UserError(f"{path} is an input, and is never replaced. Choose another --output.")
        is_taken = self._stars and path.exists() and not read_text(path).startswith(_MARK)
        if is_taken and not options.overwrite:
            raise UserError(f"{path} exists. Add --overwrite, or choose another --output.")

    def write_records(self, records: Sequence[Record]) -> None:
        """List the tomograms that a command has made."""
        results = {
            record.name: {
                role: Path(path)
                for key, path in record.outputs.items()
                if (role := "denoised" if key == "result" else key) in relion.COLUMNS
            }
            for record in records
            if record.status == "done"
        }
        self.write(results, made_here=True)

    def write(self, results: Mapping[str, Mapping[str, Path]], made_here: bool) -> None:
        """Write the rows that have results, given each name's tomograms by role."""
        rows = [
            relion.with_results(row, results[name], made_here)
            for star in self._stars
            for name, row in relion.read_tomograms(star).items()
            if name in results
        ]
        if rows:
            text = f"{_MARK}\n{relion.star_text(rows)}"
            write_bytes(self.path, text.encode(errors="surrogateescape"))
            log.info("Wrote %s", self.path)
