"""Movies, gains and mdoc files, written from the formats' descriptions."""

import functools
import struct

import numpy as np
import tifffile
from helpers import patch_bytes, write
from scipy import ndimage

from emrestore.simulation.movies import drift_path, record_frames


@functools.cache
def specimen(shape=(96, 128), contrast=0.25, seed=0):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).standard_normal(shape), 2)
    return np.exp(contrast * field / field.std())


def movie(electrons, frames=6, drift=0.0, seed=1, sensitivity=1.0):
    """Give frames in IMOD's row order, and the true drift."""
    rng = np.random.default_rng(seed)
    path = drift_path(frames, drift, rng)
    return np.stack(list(record_frames(electrons, path, rng, sensitivity))), path


def write_tiff(path, frames, **tags):
    path.parent.mkdir(parents=True, exist_ok=True)
    tags = {"compression": "lzw", "photometric": "minisblack", "metadata": None} | tags
    tifffile.imwrite(path, frames[..., ::-1, :], **tags)
    return path


def nibbles(frames):
    return (frames[..., 0::2] | frames[..., 1::2] << 4).astype(np.uint8)


def write_four_bit(path, frames):
    write(path, nibbles(frames).view(np.int8))
    patch_bytes(path, 0, [frames.shape[2], frames.shape[1], frames.shape[0], 101])
    return path


def _eer_stream(events, skip_bits):
    """Runs of empty pixels, least bit first. Each but a full one ends in an event of 4 bits."""
    bits, position, full = [], 0, 2**skip_bits - 1
    for event in [*np.flatnonzero(events).tolist(), events.size]:
        runs, rest = divmod(event - position, full)
        for run in [full] * runs + [rest]:
            bits += [run >> bit & 1 for bit in range(skip_bits)]
        bits += [0, 1, 0, 1]
        position = event + 1
    return np.packbits(bits + [0] * (-len(bits) % 64), bitorder="little").tobytes()


def write_eer(path, events, compression=65001, notes="", orientation=1):
    """Write a BigTIFF with one strip a frame."""
    content, link = bytearray(b"II+\0\x08\0\0\0" + bytes(8)), 8
    xml = f'<metadata><item name="numberOfFrames">{len(events)}</item>{notes}</metadata>'.encode()
    for frame in events[:, ::-1]:
        strip, start = _eer_stream(frame, 8 if compression == 65000 else 7), len(content)
        content += strip + xml + bytes(len(xml) % 2)
        height, width = frame.shape
        tags = {256: width, 257: height, 259: compression, 273: start, 274: orientation}
        tags |= {278: height, 279: len(strip)}
        entries = [struct.pack("<HHQQ", code, 4, 1, value) for code, value in tags.items()]
        entries.append(struct.pack("<HHQQ", 65001, 7, len(xml), start + len(strip)))
        content[link : link + 8] = struct.pack("<Q", len(content))
        content += struct.pack("<Q", len(entries)) + b"".join(entries) + bytes(8)
        link = len(content) - 8
    path.write_bytes(content)
    return path


def write_mdoc(path, blocks, top="PixelSpacing = 2\nVoltage = 300"):
    texts = [
        "\n".join([f"[ZValue = {z}]", *(f"{key} = {value}" for key, value in block.items())])
        for z, block in enumerate(blocks)
    ]
    path.write_bytes("\n\n".join([top, *texts]).replace("\n", "\r\n").encode())
    return path
