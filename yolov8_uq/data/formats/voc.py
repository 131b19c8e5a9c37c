"""Pascal VOC: one XML file for each image, with the splits in lists or in folders."""

import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from yolov8_uq.data.dataset import Dataset, Object, Record
from yolov8_uq.data.formats.finder import Finder
from yolov8_uq.data.formats.layout import nearby, read_lines, split_folders, split_kind
from yolov8_uq.data.images import is_image, list_files, read_size
from yolov8_uq.errors import InputError, concerning, require
from yolov8_uq.files import head

USUAL = ("ImageSets/Main/*.txt",)
_Annotation = tuple[str, tuple[int, int] | None, list[tuple[str, Object]]]
"""The image's file name and size, if stated, and each object with its class name."""


def find_splits(path: Path) -> list[str]:
    lists = _lists(path)
    nested = not lists and any(path.glob("*/ImageSets"))  # as in VOCdevkit, which is no root
    if nested or not any(map(_is_voc, nearby(path, "*.[xX][mM][lL]", depth=3))):
        return []
    return list(lists or split_folders(path, _annotation_files(path)))


def read(path: Path, split: str) -> Dataset:
    files, lists = _annotation_files(path), _lists(path)
    finder = Finder(path, split, lists or split_folders(path, files))
    # VOC lists no classes. Collecting them from every file gives all splits the same ones.
    annotations = {file: _parse(file) for file in files}
    classes = sorted({name for *_, objects in annotations.values() for name, _ in objects})
    labels = {name: label for label, name in enumerate(classes)}
    if lists:
        chosen = [pair for listing in lists[split] for pair in _listed(listing, finder)]
        chosen = chosen if len(lists[split]) == 1 else list(dict(chosen).items())
    else:
        folders = [path / folder for folder in split_folders(path, files)[split]]
        chosen = [(f, Path(f).stem) for f in files if any(map(Path(f).is_relative_to, folders))]
    records = []
    for file, id in chosen:
        require(file in annotations, f"{file}: not among the VOC annotations of {path}")
        name, size, named = annotations[file]
        image = _image(Path(file), name, finder)
        objects = [unlabelled._replace(label=labels[name]) for name, unlabelled in named]
        records.append(Record(image, id, size or read_size(image), objects, file))
    dataset = Dataset.from_records(lists[split][0] if lists else path, records, classes)
    lines = {line for listing, *_ in lists.values() for line in read_lines(listing).values()}
    listed = {Path(_ids(line)[-1]).parts for line in lines}
    known = (
        f for f in finder.files if Path(f).relative_to(path).with_suffix("").parts[1:] in listed
    )
    return finder.report(dataset, {path}, known)


def _is_voc(file: Path) -> bool:
    """In `Annotations/` a damaged file is an error. Elsewhere it may be any other XML."""
    return file.parent.name == "Annotations" or bool(re.search(rb"<annotation\b", head(file)))


def _annotation_files(root: Path) -> list[str]:
    usual = (root / "Annotations").is_dir() and _lists(root)
    files = list_files(root / "Annotations" if usual else root)
    return [file for file in files if file.lower().endswith(".xml") and _is_voc(Path(file))]


def _lists(root: Path) -> dict[str, list[Path]]:
    files = nearby(root, "ImageSets/Main/*.txt") or nearby(root, "ImageSets/*.txt")
    files = files or [file for file in nearby(root, "*.txt") if split_kind(file.stem)]
    lists = {file.stem: [file] for file in files}
    for split in ("train", "val"):  # VoTT writes only lists for each class.
        if split not in lists and (parts := [f for f in files if f.stem.endswith(f"_{split}")]):
            lists[split] = parts
    return lists


def _ids(line: str) -> list[str]:
    """What a list's line may mean. Besides `a` and `day/a`, tools write `a -1` and `a.jpg 1`."""
    name = re.sub(r"\s+(-1|0|1)$", "", line).strip('"')
    return [line, name.rpartition(".")[0] if is_image(name) or name.endswith(".xml") else name]


def _listed(listing: Path, finder: Finder) -> Iterator[tuple[str, str]]:
    """The annotation file and the id of each line."""
    for number, line in read_lines(listing).items():
        for id in _ids(line):
            name = f"Annotations/{id}.xml"
            if files := finder.as_written(name) or finder.matches(name):
                break
        require(files, f"{listing}, line {number}: {line!r} has no XML file")
        yield str(finder.only(name, files)), id


def _image(file: Path, stated: str, finder: Finder) -> Path:
    """The image that is named like its annotation file, since the `stated` name is often old."""
    usual = [finder.root / "JPEGImages", file.parent.parent / "images"]
    near = next(filter(Path.is_dir, usual), file.parent)
    suffix = Path(stated).suffix if is_image(stated) else ".jpg"
    name = re.sub("^Annotations", "JPEGImages", str(file.relative_to(finder.root))[:-4]) + suffix
    matches = finder.as_written(name) or finder.matches(name, near, any_image=True)
    with concerning(file):
        if stated and not matches:
            return finder.find(stated, [], near)
        return finder.only(name, matches)


def _parse(file: str) -> _Annotation:
    try:
        root = ElementTree.parse(file).getroot()
        width, height = (int(float(root.findtext(f"size/{s}") or 0)) for s in ("width", "height"))
    except (ElementTree.ParseError, ValueError, OverflowError, LookupError) as error:
        raise InputError(f"{file}: not valid VOC XML ({error})") from None
    objects = []
    for number, element in enumerate(root.findall("object"), 1):
        name = element.findtext("name", "").strip()
        require(name, f"{file}: object {number} has no name")
        # VOC neither rewards nor punishes finding a difficult object, as COCO treats a crowd.
        difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
        edges = {edge.tag: edge.text or "" for box in element.findall("bndbox") for edge in box}
        stated = {a.findtext("name"): a.findtext("value") for a in element.iter("attribute")}
        try:
            x1, y1, x2, y2 = (float(edges.get(e, "")) for e in ("xmin", "ymin", "xmax", "ymax"))
            angle = float(stated.get("rotation") or 0)
            objects.append((name, Object(x1, y1, x2, y2, label=0, crowd=difficult).rotated(angle)))
        except ValueError:
            raise InputError(f"{file}: object {number} needs four numbers in its bndbox") from None
    size = (width, height) if min(width, height) > 0 else None
    return root.findtext("filename", "").strip(), size, objects
