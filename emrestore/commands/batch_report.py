"""The report of a batch: one HTML file that needs no other."""

import contextlib
import hashlib
import os
import re
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote

from emrestore import __version__
from emrestore.commands.progress import log
from emrestore.commands.thumbnails import curve_picture, pictures_of
from emrestore.contract import plots, psf_plots
from emrestore.contract.errors import UserError
from emrestore.contract.jobs import Outcome, Record, to_json
from emrestore.contract.score_plots import length_text, score_text
from emrestore.contract.volumes import describe
from emrestore.io.atomic import write_bytes

_MOST_PICTURED, _MOST_PICTURE_BYTES, _MOST_LINKS = 1000, 10**8, 4
_START = '<!DOCTYPE html>\n<html lang="en">\n<meta name="generator" content="emrestore">\n'
_HEAD = """<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width">
<style>
body { font: 15px/1.4 system-ui, sans-serif; margin: 1.5em; color: #222; background: #fff }
h1 { font-size: 1.4em; margin: 0 }
table { border-collapse: collapse; width: 100%; table-layout: fixed; margin-top: 1em }
th, td { padding: .6em; border-top: 1px solid #ccc; text-align: left; vertical-align: top }
th, td, p { overflow-wrap: anywhere }
thead th { border-top: 0; color: #555 }
p { margin: 0 0 .4em; white-space: pre-line }
tbody th { border-left: 5px solid #2a7f4f }
.failed th { border-left-color: #b3261e } .failed, .error { background: #fdeeee }
.waiting th { border-left-color: #888 } .noted th { border-left-color: #d08b00 }
.error { padding: .6em; margin-top: 1em } .note { color: #7a4b00 }
.small, figcaption { color: #555; font-size: .87em; font-weight: normal }
figure { display: inline-block; margin: 0 .5em .3em 0; vertical-align: top; max-width: 100% }
img { display: block; max-width: 100%; max-height: 256px; cursor: zoom-in }
img:focus { position: fixed; inset: 0; width: 100%; height: 100%; max-height: none;
 object-fit: contain; background: #222d; pointer-events: none; z-index: 1 }
</style>
"""
_STATES = {
    "failed": "Failed",
    "waiting": "Not done yet",
    "noted": "Done, with notes",
    "done": "Done",
}
# An earlier report holds the pictures of all the results that have not changed since.
_PICTURES = re.compile(r'<td data-of="(\w+)">(.*?)</td>')


def write_report(path: Path, command: str, records: Sequence[Record], outcome: Outcome) -> None:
    """Write a row for each record: failures first, then what is not done, then those with notes."""
    known = dict(_PICTURES.findall(_earlier_report(path)))
    records = sorted(records, key=lambda record: list(_STATES).index(_state(record)))
    counts = Counter(map(_state, records))
    tally = ", ".join(f"{n} {_STATES[state].lower()}" for state, n in counts.items())
    title = escape(f"emrestore {command}: {path.parent.absolute().name}")
    parts = [_START, _HEAD, f"<title>{title}</title>\n<h1>{title}</h1>\n"]
    parts.append(_line(f"{len(records)} item{'s' * (len(records) != 1)}: {tally}."))
    parts.append(_line(f"emrestore {__version__}, {time.strftime('%Y-%m-%d %H:%M %Z')}", "small"))
    parts.append(_line(outcome.error, "error"))
    parts.append(
        '<table>\n<thead><tr><th style="width: 16%">Item<th style="width: 38%">Figures'
        "<th>Pictures (click to enlarge)</thead>\n<tbody>\n"
    )
    size = 0
    for number, record in enumerate([*records, *filter(None, [outcome.model])]):
        key = hashlib.sha256(to_json([record.outputs, record.figures]).encode()).hexdigest()[:20]
        cell = f"<td>{_line('Left out, to keep this file small.', 'small')}</td>"
        if number < _MOST_PICTURED and size < _MOST_PICTURE_BYTES:
            cell = f'<td data-of="{key}">{known.get(key) or _pictures(record)}</td>'
            size += len(cell)
        state = _state(record)
        parts.append(
            f'<tr class="{state}"><th scope="row">{_line(record.name)}'
            f"{_line(_STATES[state], 'small')}</th>"
            f"<td>{''.join(_description(record, path.parent))}</td>{cell}</tr>\n"
        )
    write_bytes(path, "".join([*parts, "</tbody>\n</table>\n</html>\n"]).encode(errors="replace"))
    log.info("Wrote %s", path)


def _earlier_report(path: Path) -> str:
    if not os.path.lexists(path):
        return ""
    with contextlib.suppress(OSError), path.open(encoding="utf-8", errors="replace") as file:
        if file.read(len(_START)) == _START:
            return file.read(2 * _MOST_PICTURE_BYTES)
    raise UserError(f"{path} exists, and is not emrestore's. Move it, or add --no-report.")


def _state(record: Record) -> str:
    if record.status == "done":
        return "noted" if record.figures.get("notes") else "done"
    return "failed" if record.status == "failed" else "waiting"


def _line(text: str, kind: str = "") -> str:
    return f'<p class="{kind}">{escape(text)}</p>'.replace('<p class="">', "<p>") if text else ""


def _description(record: Record, folder: Path) -> Iterator[str]:
    figures = record.figures
    yield _line(record.message)
    yield from map(_line, _quality(figures))
    yield from (_line(note, "note") for note in figures.get("notes", ()))
    size = figures.get("voxel_size_angstrom") or figures.get("pixel_size_angstrom")
    facts = [
        describe(figures["shape"]) if figures.get("shape") else "",
        f"pixels of {length_text(size)}" if size else "",
        f"{record.seconds:.1f} s" if record.status == "done" else "",
        f"on {figures['device']}" if "device" in figures else "",
    ]
    yield _line(", ".join(filter(None, facts)), "small")
    links = [
        f'<a href="./{quote(os.fsencode(os.path.relpath(path, folder)))}">'
        f"{escape(Path(path).name)}</a>"
        for path in list(record.outputs.values())[:_MOST_LINKS]
    ]
    more = len(record.outputs) - len(links)
    if links:
        yield f'<p class="small">{", ".join(links)}{f" and {more} more" * (more > 0)}</p>'


def _quality(figures: Mapping[str, Any]) -> Iterator[str]:
    """Word whichever measures of quality a command has taken."""
    yield figures.get("summary", "")
    if "steps" in figures:
        yield f"Trained {figures['steps']} steps in {figures['train_seconds']:.0f} s."
    if figures.get("snr") or "no_snr_because" in figures:
        yield f"{plots.snr_text(figures)}."
    if "ssim" in figures:
        yield f"{score_text(figures)}."
    if noise := figures.get("noise"):
        yield plots.noise_text(figures) if "training" in noise else psf_plots.noise_text(noise)
    if "views" in figures and (tilts := figures.get("tilt_range_deg")):
        yield f"{figures['views']} views from {tilts[0]:.1f}° to {tilts[1]:.1f}°."
    elif isinstance(views := figures.get("views"), list):
        drift = max(abs(d) for view in views for shift in view["drift_yx_pixels"] for d in shift)
        frames = sum(view["frames"] for view in views)
        yield f"{frames} frames in {len(views)} movie(s), shifted by up to {drift:.1f} px."
    if "misfit" in figures:
        yield f"It leaves {figures['misfit']:.0%} of the images unexplained."


def _pictures(record: Record) -> str:
    try:
        is_model = "model" in record.outputs
        pictures = curve_picture(record) if is_model else pictures_of(record)
    except (UserError, OSError, ValueError) as error:
        return _line(f"No picture: {error}", "small")
    return "".join(
        f'<figure><img tabindex="0" alt="{escape(caption)}" src="data:image/jpeg;base64,{jpeg}">'
        f"<figcaption>{escape(caption)}</figcaption></figure>"
        for caption, jpeg in pictures.items()
    )
