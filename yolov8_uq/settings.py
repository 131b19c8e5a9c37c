"""What all config dataclasses share."""

import json
from dataclasses import asdict, fields
from typing import Any, TypeVar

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


def differences(old: dict[str, Any], new: dict[str, Any]) -> str:
    """The settings that changed, in words; empty if none did."""
    changed = [name for name, value in old.items() if new.get(name) != value]
    return "; ".join(f"{name} was {old[name]!r} and is now {new.get(name)!r}" for name in changed)
