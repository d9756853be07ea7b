"""cryoCARE's three JSON configurations."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from emrestore.contract.errors import UserError
from emrestore.contract.jobs import read_json
from emrestore.contract.pairing import PairPaths, pair_halves


class Config:
    """One configuration. Its paths are from the current folder, as they are for cryoCARE."""

    def __init__(self, path: Path) -> None:
        self.path, self._values = path, read_json(path)

    def text(self, key: str) -> str:
        """Give a path or a name that must be there."""
        return str(self._checked(key, self._values.get(key), str, "text"))

    def count(self, key: str) -> int | None:
        """Give a whole number, if the key is there."""
        if (value := self._values.get(key)) is None:
            return None
        return int(self._checked(key, value, int, "a whole number"))

    def present(self, *keys: str) -> list[str]:
        """Tell which of some keys are there."""
        return [key for key in keys if key in self._values]

    @property
    def overwrite(self) -> bool:
        """Whether results may be replaced. RELION writes this as text."""
        return str(self._values.get("overwrite")).lower() in ("true", "1")

    @property
    def gpu(self) -> int | None:
        """The first GPU that is asked for."""
        first = next(iter(self._list("gpu_id")), None)
        return None if first is None else self._checked("gpu_id", first, int, "a whole number")

    def pairs(self) -> list[PairPaths]:
        """Give the halves and masks. Lists go by position, and two folders by name."""
        even, odd, masks = (
            [Path(self._checked(key, path, str, "a path")) for path in self._list(key)]
            for key in ("even", "odd", "mask")
        )
        if not even or len(even) != len(odd) or len(masks) not in (0, len(even)):
            raise UserError(
                f'{self.path} has {len(even)} "even", {len(odd)} "odd" and {len(masks)} "mask" '
                "files. It needs as many odd halves as even ones, and a mask for all or none."
            )
        return [
            pair
            for index, halves in enumerate(zip(even, odd))
            for pair in pair_halves([halves[0]], [halves[1]], masks[index : index + 1])
        ]

    def _list(self, key: str) -> list[Any]:
        value = self._values.get(key)
        return value if isinstance(value, list) else [value] * (value is not None)

    def _checked(self, key: str, value: Any, kind: type, description: str) -> Any:
        if not isinstance(value, kind) or isinstance(value, bool) or value == "":
            raise UserError(f'{self.path} needs {description} for "{key}", not {value!r}.')
        return value
