"""YOLO text labels, described by a `data.yaml`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from yolov8_uq.data.dataset import Dataset, Object, Record
from yolov8_uq.data.images import list_images, read_size
from yolov8_uq.errors import InputError, require

_SPLITS = ("train", "val", "valid", "test")
# Labels in px, or in per cent, land far outside; rounding and cropped objects do not.
_PLAUSIBLE = (-1.0, 2.0)


def find_splits(path: Path) -> list[str]:
    file = _description_file(path)
    if file is None:
        return []
    description = _description(file)
    splits = [split for split in _SPLITS if description.get(split)]
    require(splits, f"{file}: names no train, val or test images")
    return splits


def read(path: Path, split: str) -> Dataset:
    file = _description_file(path)
    assert file is not None
    description = _description(file)
    classes = _classes(file, description)
    entries = description[split] if isinstance(description[split], list) else [description[split]]
    roots = [file.parent / _portable(description.get("path") or ""), file.parent]
    images = [image for entry in entries for image in _images(_locate(file, entry, roots), roots)]
    require(images, f"{file}: no images in {', '.join(map(str, entries))}")
    require(
        any(_label_file(image).is_file() for image in images),
        f"{file}: no label files for split {split!r}; expected {_label_file(images[0])}",
    )
    return Dataset.from_records(file, _records(images, len(classes)), classes)


def _description_file(path: Path) -> Path | None:
    files = [path] if path.is_file() else [path / "data.yaml", path / "dataset.yaml"]
    return next((f for f in files if f.suffix.lower() in (".yaml", ".yml") and f.is_file()), None)


def _description(file: Path) -> dict[str, Any]:
    try:
        # BaseLoader keeps every value as text: a class named "no" or "007" is not False or 7.
        description = yaml.load(file.read_bytes(), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{file}: not valid YAML ({' '.join(str(error).split())})") from None
    require(isinstance(description, dict), f"{file}: expected keys such as train, val and names")
    return {key: value for key, value in description.items() if value not in ("null", "~")}


def _classes(file: Path, description: dict[str, Any]) -> list[str]:
    names = description.get("names")
    if isinstance(names, dict):
        indices = [str(index) for index in range(len(names))]
        require(set(names) == set(indices), f"{file}: names must be numbered from 0 without gaps")
        names = [names[index] for index in indices]
    if not (names and isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise InputError(f"{file}: names must be a list, or a map from 0, of class names")
    count = description.get("nc", str(len(names)))
    require(count == str(len(names)), f"{file}: nc is {count}, but there are {len(names)} names")
    return names


def _portable(path: object) -> str:
    return str(path).strip().replace("\\", "/")


def _locate(file: Path, entry: object, roots: list[Path]) -> Path:
    """Find a path that `file` names. Roboflow writes "../train" for what lies beside the file."""
    name = _portable(entry)
    places = [root / name.removeprefix("../") for root in roots] + [root / name for root in roots]
    for place in places:
        if place.exists():
            return place
    raise InputError(f"{file}: cannot find {name}; looked for {places[0]}")


def _images(place: Path, roots: list[Path]) -> list[Path]:
    if place.is_dir():
        return list_images(place)
    if place.suffix.lower() != ".txt":
        return [place]
    return [_locate(place, line, [place.parent, *roots]) for _, line in _lines(place)]


def _label_file(image: Path) -> Path:
    """The last folder named "images" becomes "labels"; without one, labels lie beside images."""
    before, found, after = image.absolute().as_posix().rpartition("/images/")
    file = Path(f"{before}/labels/{after}" if found else image).with_suffix(".txt")
    capitals = file.with_suffix(".TXT")
    return capitals if not file.exists() and capitals.exists() else file


def _records(images: list[Path], classes: int) -> Iterator[Record]:
    for image in images:
        size, labels = read_size(image), _label_file(image)
        objects = []
        for number, line in _lines(labels) if labels.is_file() else ():
            try:
                objects.append(_object(line, size, classes))
            except InputError as error:
                raise InputError(f"{labels}, line {number}: {error}") from None
        yield Record(image, image.stem, size, objects)


def _lines(file: Path) -> list[tuple[int, str]]:
    try:
        lines = file.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise InputError(f"{file}: not UTF-8 text; save it again as UTF-8") from None
    return [(number, line) for number, line in enumerate(lines, 1) if line.strip()]


def _object(line: str, size: tuple[int, int], classes: int) -> Object:
    try:
        label, *values = map(float, line.split())
    except ValueError:
        raise InputError(f"expected numbers like 0.5 between spaces, not {line!r:.60}") from None
    if not (label.is_integer() and 0 <= label < classes):
        raise InputError(f"class {label:g} is not one of the {classes} names, counted from 0")
    if not all(_PLAUSIBLE[0] <= value <= _PLAUSIBLE[1] for value in values):
        raise InputError("coordinates must be fractions of the image's size, from 0 to 1")
    if len(values) == 4 and min(values[2:]) >= 0:
        x, y, width, height = values
        xs, ys = [x - width / 2, x + width / 2], [y - height / 2, y + height / 2]
    elif len(values) >= 6 and len(values) % 2 == 0:
        xs, ys = values[0::2], values[1::2]
    else:
        raise InputError("expected a class and then x y width height, or the points of a polygon")
    width, height = size
    return Object(min(xs) * width, min(ys) * height, max(xs) * width, max(ys) * height, int(label))
