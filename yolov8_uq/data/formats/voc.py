"""Pascal VOC: `Annotations/*.xml`, `JPEGImages/` and lists in `ImageSets/Main/`."""

from pathlib import Path
from xml.etree import ElementTree

from yolov8_uq.data.dataset import Dataset, Object, Record
from yolov8_uq.data.images import list_images, read_size
from yolov8_uq.errors import InputError, require


def find_splits(path: Path) -> list[str]:
    if not (path / "Annotations").is_dir():
        return []
    splits = sorted(file.stem for file in path.glob("ImageSets/Main/*.txt"))
    require(splits, f"{path}: list each split's images in ImageSets/Main/train.txt and val.txt")
    return splits


def read(path: Path, split: str) -> Dataset:
    listing = path / "ImageSets" / "Main" / f"{split}.txt"
    images = {image.stem: image for image in list_images(path / "JPEGImages")}
    # VOC lists no classes. Collecting them from every file gives all splits the same ones.
    annotations = {file.stem: _parse(file) for file in path.glob("Annotations/[!.]*.[xX][mM][lL]")}
    classes = sorted({name for _, objects in annotations.values() for name, _ in objects})
    labels = {name: label for label, name in enumerate(classes)}
    records = []
    for line in listing.read_text(encoding="utf-8-sig", errors="replace").splitlines():
        if not (id := line.strip()):
            continue
        require(id in images, f"{listing}: {id!r} has no image in JPEGImages")
        require(id in annotations, f"{listing}: {id!r} has no file in Annotations")
        size, named = annotations[id]
        objects = [unlabelled._replace(label=labels[name]) for name, unlabelled in named]
        records.append(Record(images[id], id, size or read_size(images[id]), objects))
    return Dataset.from_records(listing, records, classes)


def _parse(file: Path) -> tuple[tuple[int, int] | None, list[tuple[str, Object]]]:
    """The image's size, if stated, and each object with its class name."""
    try:
        root = ElementTree.parse(file).getroot()
        width, height = (int(float(root.findtext(f"size/{s}") or 0)) for s in ("width", "height"))
    except (ElementTree.ParseError, ValueError, OverflowError, LookupError) as error:
        raise InputError(f"{file}: not valid VOC XML ({error})") from None
    objects = []
    for number, element in enumerate(root.findall("object"), 1):
        name = element.findtext("name", "").strip()
        require(name, f"{file}: object {number} has no name")
        try:
            x1, y1, x2, y2 = (
                float(element.findtext(f"bndbox/{edge}", ""))
                for edge in ("xmin", "ymin", "xmax", "ymax")
            )
        except ValueError:
            raise InputError(f"{file}: object {number} needs four numbers in its bndbox") from None
        # VOC neither rewards nor punishes finding a difficult object, as COCO treats a crowd.
        difficult = element.findtext("difficult", "").strip() == "1"
        objects.append((name, Object(x1, y1, x2, y2, label=0, crowd=difficult)))
    return ((width, height) if min(width, height) > 0 else None), objects
