"""Turning a config dataclass into a command line. Every field is an option and a YAML key."""

import typing
from collections.abc import Sequence
from dataclasses import MISSING, fields, is_dataclass
from typing import Any, NoReturn, TypeVar

from jsonargparse import ArgumentParser, set_parsing_settings

from yolov8_uq.errors import InputError

C = TypeVar("C")


def parse(config_type: type[C], command: str, arguments: Sequence[str]) -> C:
    set_parsing_settings(docstring_parse_attribute_docstrings=True)
    parser = _Parser(prog=f"yolov8-uq {command}", description=config_type.__doc__)
    parser.add_argument("--config", action="config", help="A YAML file of these settings.")
    parser.add_class_arguments(config_type, as_group=False)
    values = parser.instantiate(parser.parse_args(_join_lists(config_type, arguments)))
    return config_type(**{f.name: values[f.name] for f in fields(config_type)})


class _Parser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise InputError(" ".join(message.split()))
