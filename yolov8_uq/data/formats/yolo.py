"""YOLO text labels, described by a YAML file, by Darknet's `obj.data`, or by a class list alone."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from yolov8_uq.data.dataset import Dataset, Object, Record
from yolov8_uq.data.formats.finder import Finder
from yolov8_uq.data.formats.layout import nearby, read_lines, split_folders, split_kind
from yolov8_uq.data.images import is_image, list_files, list_images, read_size
from yolov8_uq.errors import InputError, concerning, require
from yolov8_uq.files import head

USUAL = ("data.yaml", "dataset.yaml")
_CLASS_LISTS = ("classes.txt", "*.names", "_darknet.labels")
_IMAGE_FOLDER = re.compile(r"(?<=[\\/])(images|Images|JPEGImages)(?=[\\/])")
_LABEL_FOLDERS = ("labels", "Labels")
# Labels in px, or in per cent, land far outside; rounding and cropped objects do not.
_PLAUSIBLE = (-1.0, 2.0)


def find_splits(path: Path) -> list[str]:
    file = _description_file(path)
    return list(_splits(_description(file), path if path.is_dir() else file.parent)) if file else []


def read(path: Path, split: str) -> Dataset:
    file = _description_file(path)
    assert file is not None
    description, folder = _description(file), path if path.is_dir() else file.parent
    splits, stated = _splits(description, folder), _portable(description.get("path", ""))
    roots = [folder / stated, folder]
    finder = Finder(next(filter(os.path.isdir, roots)), split, splits)
    with concerning(file):
        classes = _classes(description, finder)
        places = [_locate(_portable(entry), roots, finder, stated) for entry in splits[split]]
        images = [image for place in places for image in _images(place, roots, finder)]
        require(images, f"no images in {', '.join(map(str, places))}")
        labels = [_label_file(image) for image in images]
        expected = next(_label_places(images[0]))
        require(any(labels), f"no label files for split {split!r}; expected {expected}")
    records = _records(images, labels, len(classes), "kpt_shape" in description)
    folders = set(filter(Path.is_dir, places)) or {image.parent for image in images}
    folders |= {Path(next(_label_places(folder / "a.jpg"))).parent for folder in folders}
    folders = {folder.absolute() for folder in (*folders, path)}
    return finder.report(Dataset.from_records(file, records, classes), folders)


def _description_file(path: Path) -> Path | None:
    if path.is_file():
        return path if path.suffix.lower() in (".yaml", ".yml", ".data") else None
    if usual := [path / name for name in USUAL if (path / name).is_file()]:
        return usual[0]
    for pattern, depth in (("*.y*ml", 0), ("*.data", 1)):
        files = [file for file in nearby(path, pattern, depth) if _names_classes(file)]
        require(len(files) < 2, f"{path}: holds {' and '.join(f.name for f in files)}; name one")
        if files:
            return files[0]
    files = [file for pattern in _CLASS_LISTS for file in nearby(path, pattern, depth=2)]
    # Tools leave a class list beside VOC and COCO files too.
    if not files or not any(map(_label_file, list_images(path))):
        return None
    for file in files:
        require(read_lines(file) == read_lines(files[0]), f"{file}: differs from {files[0]}")
    return files[0]


def _names_classes(file: Path) -> bool:
    """Other YAML files need not be valid. A network's has `nc` too, but no splits."""
    keys = _description(file) if re.search(rb"\b(names|nc)\W? *[:=]", head(file)) else {}
    return "names" in keys or ("nc" in keys and any(map(split_kind, keys)))


def _description(file: Path) -> dict[str, Any]:
    """The keys of a `data.yaml`, whichever kind of file describes the data set."""
    if file.suffix.lower() == ".data":
        pairs = (line.partition("=") for line in read_lines(file).values() if line[0] not in "#;")
        return {key.strip(): value.strip() for key, _, value in pairs}
    if file.suffix.lower() not in (".yaml", ".yml"):
        return {"names": str(file.absolute())}
    try:
        # BaseLoader keeps every value as text: a class named "no" or "007" is not False or 7.
        description = yaml.load(file.read_bytes(), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{file}: not valid YAML ({' '.join(str(error).split())})") from None
    require(isinstance(description, dict), f"{file}: expected keys such as train, val and names")
    return {key: value for key, value in description.items() if value not in ("", "null", "~", [])}


def _splits(description: dict[str, Any], root: Path) -> dict[str, list[Any]]:
    """Each split's folders and lists: those that are named, or else those that are there."""
    named = {
        key: value if isinstance(value, list) else [value]
        for key, value in description.items()
        if split_kind(key) or (key != "names" and str(value).endswith(".txt"))
    }
    lists = {f.stem: [f.name] for f in nearby(root, "*.txt") if split_kind(f.stem)}
    return named or lists or split_folders(root, filter(is_image, list_files(root)))


def _classes(description: dict[str, Any], finder: Finder) -> list[str]:
    names, count = description.get("names"), str(description.get("nc", ""))
    if names is None and re.fullmatch("[0-9]{1,5}", count):
        names = [str(index) for index in range(int(count))]
    elif isinstance(names, str) and names.endswith((".txt", ".names", ".labels", ".list")):
        lines = read_lines(finder.find(names, [finder.root / names]))
        names = [lines.get(number + 1, "") for number in range(max(lines, default=0))]
    elif isinstance(names, dict):
        indices = [str(index) for index in range(len(names))]
        require(set(names) == set(indices), "names must be numbered from 0 without gaps")
        names = [names[index] for index in indices]
    if not (names and isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise InputError("names must be a list, or a map from 0, of class names")
    require(count in ("", str(len(names))), f"nc is {count}, but there are {len(names)} names")
    return names


def _portable(path: object) -> str:
    return str(path).strip().replace("\\", "/")


def _locate(name: str, roots: list[Path], finder: Finder, stated_root: str = "") -> Path:
    """As written comes first, but Roboflow writes "../train" for what lies beside the file."""
    places = (root / form for root in roots for form in (name, name.removeprefix("../")))
    relative = stated_root and not re.match(r"/|\w:/", name)
    return finder.find(f"{stated_root}/{name}" if relative else name, places)


def _images(place: Path, roots: list[Path], finder: Finder) -> list[Path]:
    if place.is_dir():
        return list_images(place)
    if place.suffix.lower() != ".txt":
        return [place]
    roots = list(dict.fromkeys([place.parent, *roots]))
    return [_locate(_portable(line), roots, finder) for line in read_lines(place).values()]


def _label_places(image: Path) -> Iterator[str]:
    """Where labels may lie: with "labels" in place of a folder named "images", or beside it."""
    stem = os.path.splitext(image.absolute())[0]
    folders = reversed(list(_IMAGE_FOLDER.finditer(stem)))
    stems = [stem[: f.start()] + name + stem[f.end() :] for f in folders for name in _LABEL_FOLDERS]
    return (place + suffix for place in (*stems, stem) for suffix in (".txt", ".TXT"))


def _label_file(image: Path) -> str:
    return next(filter(os.path.isfile, _label_places(image)), "")


def _records(images: list[Path], labels: list[str], classes: int, pose: bool) -> Iterator[Record]:
    for image, file in zip(images, labels, strict=True):
        size, lines, objects = read_size(image), read_lines(Path(file)) if file else {}, []
        for number, line in lines.items():
            try:
                objects.append(_object(line, size, classes, pose))
            except InputError as error:
                raise InputError(f"{file}, line {number}: {error}") from None
        yield Record(image, image.stem, size, objects, file, list(lines))


def _object(line: str, size: tuple[int, int], classes: int, pose: bool) -> Object:
    try:
        label, *values = map(float, line.split())
    except ValueError:
        raise InputError(f"expected numbers like 0.5 between spaces, not {line!r:.60}") from None
    if not (label.is_integer() and 0 <= label < classes):
        raise InputError(f"class {label:g} is not one of the {classes} names, counted from 0")
    if pose or len(values) == 5:  # Keypoints, a score or a track's id follow the box.
        values = values[:4]
    elif len(values) % 3 == 1 and 2 in values[6::3] and set(values[6::3]) <= {0, 1, 2}:
        raise InputError("holds keypoints, so the data set needs a data.yaml with kpt_shape")
    for value in values:
        if not _PLAUSIBLE[0] <= value <= _PLAUSIBLE[1]:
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
