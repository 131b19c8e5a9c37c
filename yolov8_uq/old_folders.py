"""Version 0.1 kept no record of the files it wrote, so they are recognised by their contents."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from yolov8_uq.files import head

_STARTS = {
    "environment.yaml": rb"- yolov8_uq: ",
    "history.csv": rb"epoch,[^\n]*,lr,images_per_second",
    "results.csv": rb"method,corruption,severity,metric,value,low,high\n",
    "comparisons.csv": rb"method,other_method,corruption,severity,metric,other_metric,value,",
    "study.json": rb'{\s+"version": 1,\s+"data": .*"fingerprint": ',
    "calibrations/[0-9]*.json": rb'{\s+"format": "yolov8_uq',
    "detections.json": rb'{"categories": \[{"id": [^\n]*\n"annotations": \[\n'
    rb'(\],\n"images"|{"id": 1, [^\n]*"support": )',
    "rvc1.json": rb'{"classes": \[[^\n]*\n"detections": \[\n',
    "detections.csv": rb"file,class,score,support,aleatoric_box,",
    "ranking.csv": rb"file,picture,detections,(aleatoric|epistemic)_(box|class)\n",
    "sweeps.csv": rb"method,corruption,severity,knob,setting,",
    "index.html": rb"<!DOCTYPE html>.*<title>Detector uncertainty: ",
    "by_kind.csv": rb"method,kind,true_sigma,found,",
    "scenes/annotations/instances_*.json": rb'{"images": \[{"id": 0, "file_name": "\w+0000\.bmp"',
    "scenes/images/*/*[0-9][0-9][0-9][0-9].bmp": rb"BM6l\0\0",  # the size of 96 x 96 pixels
}
_CONFIG = rb"last_layer_ensemble:.*\nswag:|weights:.*\naleatoric_fallback: \w+\ncalibration:"


def old_files(folder: Path) -> Iterator[str]:
    """The names of the files that version 0.1 wrote into `folder`."""
    files = [f for name, start in _STARTS.items() for f in folder.glob(name) if _starts(f, start)]
    if folder / "environment.yaml" in files and _starts(folder / "config.yaml", _CONFIG):
        files.append(folder / "config.yaml")
    if (page := folder / "index.html") in files:
        links = re.findall(rb'href="((?:figures|tables)/[\w.]+)"', page.read_bytes())
        files += filter(Path.is_file, (folder / link.decode() for link in links))
    files += filter(_is_drawing, folder.glob("pictures/*.jpg"))
    return (file.relative_to(folder).as_posix() for file in files)


def _starts(file: Path, pattern: bytes) -> bool:
    return bool(re.match(pattern, head(file), re.DOTALL))


def _is_drawing(file: Path) -> bool:
    """A drawing is a JPEG of quality 90 above a dark legend that starts with a blue square."""
    if not _starts(file, b"\xff\xd8\xff\xe0.{16}\xff\xdb\0C\0\3\2\2\3\2\2\3\3\3\3\4"):
        return False
    try:
        with Image.open(file) as image:
            legend = np.asarray(image.convert("RGB"))[-64:].astype(int)
    except OSError:
        return False
    from_blue = abs(legend[:, :48] - (86, 180, 233)).max(2)
    return bool(abs(legend[-1] - 20).mean() < 3 and from_blue.min() < 20)
