"""Telling which fast scan each slow scan belongs to."""

from __future__ import annotations

import re
from typing import Sequence

from emrestore.contract.image_names import find_partners

_REPEAT_NUMBER = re.compile(r"[-_. ]*(rep(eat)?|scan)?[-_. ]*\d+$", re.IGNORECASE)


def find_owners(targets: Sequence[str], inputs: Sequence[str]) -> list[int | None]:
    """Give the index of each target's input, by name. Repeats end in a number of their own."""
    if len(inputs) == 1:
        return [0] * len(targets)
    whole = find_partners(targets, inputs)
    repeated = find_partners([_REPEAT_NUMBER.sub("", name) for name in targets], inputs)
    return [second if first is None else first for first, second in zip(whole, repeated)]
