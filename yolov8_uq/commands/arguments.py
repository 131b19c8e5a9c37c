"""Turning a config dataclass into a command line. Every field is an option and a YAML key."""

import json
import re
from argparse import Action
from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass
from itertools import takewhile
from typing import Any, TypeVar, get_args, get_origin

from jsonargparse import ArgumentError, ArgumentParser, DefaultHelpFormatter, set_parsing_settings

from yolov8_uq.errors import InputError, require

C = TypeVar("C")

_VALUE: dict[Any, str] = {bool: r"(?i)(true|false)$", tuple[float, ...]: r"[\d.]+$|\["}
_UNSET: tuple[Any, ...] = (None, (), {})
# Settings that users know from Ultralytics.
_OUR_NAMES = {
    "model": "weights",
    "source": "images",
    "imgsz": "image_size",
    "batch": "batch_size",
    "conf": "confidence",
    "iou": "nms_iou",
    "max_det": "max_boxes",
    "lr": "optimizer.lr",
    "lr0": "optimizer.lr",
    "project": "out",
}


class _Help(DefaultHelpFormatter):
    """Help without Python's signatures and types."""

    def start_section(self, heading: str | None) -> None:
        # A dataclass without a docstring has its signature as one.
        if named := re.match(r"(\w+?)(Config)?\(", heading or ""):
            heading = re.sub("(?<=[a-z])(?=[A-Z])", " ", named[1]) + " settings"
        super().start_section(heading)

    def _get_help_string(self, action: Action) -> str:
        text = re.sub(
            r"type: %\(type\)s, |, type: %\(type\)s", "", super()._get_help_string(action)
        )
        return text.replace(" (default: %(default)s)", "") if action.default in _UNSET else text


class _Parser(ArgumentParser):
    """A class, because an option such as --swag.help makes another parser of the same one."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(formatter_class=_Help, **settings)


def parse(config: type[C], command: str, arguments: Sequence[str], bare: str | None = None) -> C:
    """Build `config` from the arguments. Words that follow no option go to the field `bare`."""
    set_parsing_settings(
        docstring_parse_attribute_docstrings=True, allow_abbrev=False, config_include_enabled=True
    )
    parser = _Parser(
        prog=f"yolov8-uq {command}",
        usage="%(prog)s [--config FILE] [--SETTING VALUE ...]"
        + (f" {bare.upper()} ..." if bare else ""),
        description=config.__doc__,
        exit_on_error=False,
    )
    parser.add_argument(
        "--config", action="config", help="A YAML file of settings; may be repeated."
    )
    parser.add_class_arguments(config, as_group=False)
    try:
        parsed = parser.parse_args(list(_normalised(arguments, dict(_leaves(config)), bare)))
        _require_values(config, parsed)
        values = parser.instantiate(parsed)
    except ArgumentError as error:
        raise InputError(_with_hints(str(error), list(arguments))) from None
    except UnicodeDecodeError:
        raise InputError("the config file is not UTF-8 text; save it again as UTF-8") from None
    return config(**{name: values[name] for name in config.__dataclass_fields__})  # type: ignore[attr-defined]


def _require_values(kind: Any, value: Any, name: str = "") -> None:
    """The parser lets null, or `lr:` with nothing after it, stand for any type."""
    kinds = get_args(kind) or (kind,)
    if value is None:
        require(type(None) in kinds, f"{name[:-1]} is empty; give it a value, or leave it out")
    elif get_origin(kind) is dict:
        for key, entry in value.items():
            _require_values(kinds[1], entry, f"{name}{key}.")
    else:
        for field in (f for section in filter(is_dataclass, kinds) for f in fields(section)):
            if field.name in value:
                _require_values(field.type, value[field.name], f"{name}{field.name}.")


def _leaves(config: Any, prefix: str = "--") -> Iterator[tuple[str, Any]]:
    for field in fields(config):
        yield prefix + field.name, field.type
        for section in filter(is_dataclass, (field.type, *get_args(field.type))):
            yield from _leaves(section, f"{prefix}{field.name}.")


def _normalised(arguments: Sequence[str], types: dict[str, Any], bare: str | None) -> Iterator[str]:
    """Allow `--weights a b` and a lone `--compile`, and let options override any config file."""
    words = [
        part for word in arguments for part in (word.split("=", 1) if word[:2] == "--" else [word])
    ]
    configs: list[str] = []
    options: list[str] = []
    loose: list[str] = []
    while words:
        word = words.pop(0)
        if not word.startswith("--"):
            (options if word == "-h" or not bare else loose).append(word)
            continue
        option = "--" + word[2:].replace("-", "_")
        kind = types.get(option)
        # Images may follow a switch or a list of numbers.
        pattern = _VALUE.get(kind, r"(?!--)") if bare else r"(?!--)"
        values = list(takewhile(re.compile(pattern).match, words))
        is_list = tuple in map(get_origin, (kind, *get_args(kind)))
        values = values if is_list else values[:1]
        del words[: len(values)]
        if is_list and values and values[0][:1] != "[":
            values = [json.dumps(values)]
        elif kind is bool and not values:
            values = ["true"]
        (configs if option == "--config" else options).extend([option, *values])
    yield from configs + options
    if loose:
        yield from (f"--{bare}", json.dumps(loose))


def _with_hints(complaint: str, arguments: list[str]) -> str:
    """`complaint` on one line, followed by whichever remedies fit."""
    names = [word.lstrip("-").partition("=")[0] for word in arguments if re.match(r"--|\w+=", word)]
    hints = [f"{name} is --{_OUR_NAMES[name]} here" for name in names if name in _OUR_NAMES]
    if any(re.match(r"\w+=", word) for word in arguments):
        hints.append("write settings as --name value")
    if re.search("escape|hex\\w+ number", complaint):
        hints.append("in YAML, put a path with backslashes in single quotes")
    if re.search(r"'(names|nc|train|val|path|roboflow)\b[^']*' is not accepted", complaint):
        hints.append("a data.yaml goes after --data")
    return "; ".join([" ".join(complaint.split()), *hints])
