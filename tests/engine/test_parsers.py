"""Seeded properties of each parser: damage is read or named, and a file's spelling is nothing."""

import contextlib
import json
import random
import re
import tempfile
import time
from pathlib import Path

import pytest
from samples import header_of, readers, write_samples

from emrestore import UserError

NAMES = list(readers(Path()))
TEXTS = NAMES[: NAMES.index("plain.tif")]
WORDS = [
    *["0", "-1", "1", "2", "0.5", "1e-30", "1e11", "-1e11", "1e999", "nan", "inf", "9" * 5000],
    *[
        "",
        " ",
        "\n",
        "x",
        "1,5",
        "1-",
        "²",
        "٣",
        "\udcff",
        '"',
        "'",
        "#",
        "=",
        "[",
        "$",
        "..",
        "\\",
    ],
]
VALUES = [None, True, 0, -1, 0.5, 10**400, float("nan"), "", "x", "\0", "x" * 300, [], [[]], {}]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("samples")
    write_samples(root)
    return root


@contextlib.contextmanager
def holding(path, content):
    original = path.read_bytes()
    path.write_bytes(content)
    try:
        yield
    finally:
        path.write_bytes(original)


def damaged_text(text, rng):
    lines = text.splitlines(keepends=True)
    if (way := rng.random()) < 0.1:
        return text[: rng.randrange(len(text))]
    # The first lines of a table decide how the rest is read.
    at = rng.randrange(len(lines) if rng.random() < 0.7 else 1)
    if way < 0.25:
        lines[at] *= rng.choice([0, 2])
    else:
        parts = re.split(r"([-\w.]+)", lines[at])
        if len(parts) > 1:
            parts[rng.randrange(1, len(parts), 2)] = rng.choice(WORDS)
        lines[at] = "".join(parts)
    return "".join(lines)


def damaged_value(value, rng):
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.1:
        return rng.choice(VALUES)
    value, key = value.copy(), rng.choice(list(value if isinstance(value, dict) else [0]))
    value[key] = damaged_value(value[key], rng)
    if rng.random() < 0.1:
        del value[key]
    return value


def damaged_bytes(content, rng):
    if rng.random() < 0.1:
        return content[: rng.randrange(len(content))]
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(min(len(content), rng.choice([256, 10**9])))
        content[at] = rng.choice([0, 1, 2, 3, 16, 127, 255, rng.randrange(256)])
    return content


def damaged(name, content, rng):
    if name.endswith(".safetensors") and rng.random() < 0.8:
        header, weights = header_of(content)
        ours = header["__metadata__"]
        ours["emrestore"] = json.dumps(damaged_value(json.loads(ours["emrestore"]), rng))
        text = json.dumps(header).encode()
        return len(text).to_bytes(8, "little") + text + weights
    if name not in TEXTS:
        return damaged_bytes(content, rng)
    if name.endswith(".json") and rng.random() < 0.7:
        return json.dumps(damaged_value(json.loads(content), rng)).encode()
    return damaged_text(content.decode(), rng).encode(errors="surrogateescape")


@pytest.mark.parametrize("count", [25, pytest.param(600, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", NAMES)
def test_a_damaged_file_is_read_or_gets_a_message(root, name, count, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(root))
    path, read, rng = root / name, readers(root)[name], random.Random(name)
    read(path)
    refused, others = 0, {}
    for _ in range(count):
        with holding(path, content := damaged(name, path.read_bytes(), rng)):
            try:
                read(path)
            # A command words an OSError by its file's name.
            except (UserError, OSError) as error:
                refused += 1
                # A job's options are named as flags.
                is_named = getattr(error, "filename", None) or str(root) in str(error)
                if not (is_named or name == "job.json" or "--" in str(error)):
                    others[str(error)[:200]] = content
            except Exception as error:
                others[repr(error)[:200]] = content
    assert not others, "\n".join(others)
    assert refused


@pytest.mark.parametrize("name", TEXTS)
def test_line_ends_blank_lines_and_a_byte_order_mark_change_nothing(root, name):
    path, read, rng = root / name, readers(root)[name], random.Random(name)
    expected, lines = read(path), path.read_text().splitlines()
    for end in ("\n", "\r\n", "\r"):
        tails = [rng.choice(["", " ", "\t", end, f"{end}  "]) for _ in lines]
        text = rng.choice(["", "\ufeff"]) + end.join(map(str.__add__, lines, tails))
        with holding(path, text.encode()):
            assert read(path) == expected


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name in TEXTS if not name.endswith(".json")])
def test_a_long_run_of_one_character_does_not_stall_a_parser(root, name):
    path, read = root / name, readers(root)[name]
    lines = path.read_text().splitlines()
    for filler in "1 \n#-":
        began, run = time.process_time(), filler * 60_000
        for text in (f"{run}x\n" + "\n".join(lines), "\n".join(lines) + f" {run}x"):
            with holding(path, text.encode()), contextlib.suppress(UserError):
                read(path)
        # A pattern that backtracks takes a hundred times as long.
        assert time.process_time() - began < 3, filler
