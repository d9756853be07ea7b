"""Form fields made from the engine's options, and the engine's messages in the form's words."""

from __future__ import annotations

import dataclasses
import re
import typing
from pathlib import Path
from typing import Any, Collection

from pyworkflow.protocol import LEVEL_ADVANCED, LEVEL_NORMAL, params

from emrestore.contract.options.base import Options

_PARAMS = {
    bool: params.BooleanParam,
    int: params.IntParam,
    float: params.FloatParam,
    str: params.StringParam,
    Path: params.PathParam,
}


def add_options(
    form: Any,
    group: type[Options],
    leave_out: Collection[str] = (),
    only: Collection[str] = (),
    condition: str | None = None,
) -> None:
    """Add a field for each option of a group, or `only` for some, under the option's own name.

    `leave_out` may also name choices that would mean nothing in this form.
    """
    for field in dataclasses.fields(group):
        if field.name in leave_out or (only and field.name not in only):
            continue
        kind, about = group.types()[field.name], field.metadata
        optional = typing.get_origin(kind) is typing.Union
        label = about["label"] or field.name.replace("_", " ").capitalize()
        common = {
            "label": f"{label} ({about['unit']})" if about["unit"] else label,
            "help": about["help"] + " Leave it empty for the default." * optional,
            "condition": condition,
            "expertLevel": LEVEL_ADVANCED if about["advanced"] else LEVEL_NORMAL,
        }
        if typing.get_origin(kind) is typing.Literal:
            choices = [choice for choice in typing.get_args(kind) if choice not in leave_out]
            common.update(choices=choices, display=params.EnumParam.DISPLAY_HLIST)
            form.addParam(
                field.name, params.EnumParam, default=choices.index(field.default), **common
            )
        else:
            param = _PARAMS[typing.get_args(kind)[0] if optional else kind]
            form.addParam(field.name, param, default=field.default, allowsNull=optional, **common)


def read_options(protocol: Any, *groups: type[Options]) -> dict[str, Any]:
    """Give the values of the fields that `add_options` made."""
    fields = {name: protocol.getParam(name) for group in groups for name in group.types()}
    return {
        name: protocol.getEnumText(name)
        if isinstance(param, params.EnumParam)
        else _typed(getattr(protocol, name).get())
        for name, param in fields.items()
        if param is not None
    }


def checked_options(protocol: Any, *groups: type[Options]) -> dict[str, Any]:
    """Do as `read_options`, and raise `UserError` for values that their group refuses."""
    for group in groups:
        group.from_mapping(read_options(protocol, group))
    return read_options(protocol, *groups)


def _typed(value: Any) -> Any:
    """Take a text field that holds only blanks as empty."""
    return value.strip() or None if isinstance(value, str) else value


def in_form_words(protocol: Any, message: str) -> str:
    """Replace the flags in one of the engine's messages by the labels of their fields."""

    def label(match: re.Match[str]) -> str:
        param = protocol.getParam(match[1].replace("-", "_"))
        return f'"{param.label.get()}"' if param else match[0]

    message = message.replace("Use --device cpu", 'Set "GPU IDs" to No').replace("--device ", "")
    return re.sub(r"(?<!\S)--([a-z][a-z-]*)", label, message)
