"""What all config dataclasses share."""

import json
from dataclasses import asdict, fields, is_dataclass
from typing import Any, TypeVar, get_args, get_origin

T = TypeVar("T")


def several(value: tuple[T, ...] | T) -> tuple[T, ...]:
    """A setting that takes a list also takes one value, as in `site: head`."""
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def part_of(config: Any, part: type[T]) -> T:
    """The fields of `config` that it inherits from the dataclass `part`, as one of those."""
    return part(**{field.name: getattr(config, field.name) for field in fields(part)})  # type: ignore[arg-type]


def plain(config: Any) -> dict[str, Any]:
    """A dataclass as dictionaries, lists, numbers and text."""
    return json.loads(json.dumps(asdict(config), default=str))


def from_plain(kind: Any, value: Any) -> Any:
    """The inverse of `plain`, for dataclasses inside dataclasses, dictionaries and options."""
    parts = get_args(kind)
    if is_dataclass(kind):
        types = {field.name: field.type for field in fields(kind)}
        return kind(**{name: from_plain(types[name], v) for name, v in value.items()})  # type: ignore[operator]
    if get_origin(kind) is dict:
        return {key: from_plain(parts[1], entry) for key, entry in value.items()}
    if value is not None and type(None) in parts:
        return from_plain(parts[0], value)
    return tuple(value) if get_origin(kind) is tuple else value


def differences(old: dict[str, Any], new: dict[str, Any]) -> str:
    """The settings that changed, in words; empty if none did."""
    changed = [name for name, value in old.items() if new.get(name) != value]
    return "; ".join(f"{name} was {old[name]!r} and is now {new.get(name)!r}" for name in changed)
