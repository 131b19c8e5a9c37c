"""The likeliest issues as one HTML page of crops, each with the label and with the suggestion."""

import base64
import io
from pathlib import Path

import jinja2
import numpy as np
import pandas as pd
from PIL import Image

from yolov8_uq.data.dataset import Dataset
from yolov8_uq.hardware import in_threads

_SHOWN, _CROP_PX = 100, 256


def page(issues: pd.DataFrame, dataset: Dataset, summary: str) -> str:
    def card(issue: pd.Series) -> tuple[pd.Series, list[list[float]], str]:
        corners = issue.filter(regex="[xy][12]$").to_numpy(float).reshape(4, 2)
        low, high = np.nanmin(corners, 0), np.nanmax(corners, 0)
        image, jpeg = Image.fromarray(dataset.image(issue.name)), io.BytesIO()
        side = np.clip(1.5 * (high - low).max(), max(image.size) / 6, 1.1 * max(image.size))
        start = (low + high - side) / 2
        image.crop((*start, *(start + side))).resize((_CROP_PX, _CROP_PX)).save(jpeg, "JPEG")
        percent = ((corners - start) / side * 100).reshape(2, 4).round(1).tolist()
        return issue, percent, base64.b64encode(jpeg.getvalue()).decode()

    template = jinja2.Template(Path(__file__).with_suffix(".html").read_text(), autoescape=True)
    cards = in_threads(card, (issue for _, issue in issues.head(_SHOWN).iterrows()))
    return template.render(cards=cards, source=dataset.source, summary=summary)
