"""The tables that an evaluation leaves: `results.csv`, `comparisons.csv` and `matches.parquet`."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from yolov8_uq.data.corruptions import Condition
from yolov8_uq.files import atomic_write, write_text
from yolov8_uq.metrics.bootstrap import Estimate, summarise
from yolov8_uq.metrics.judgement import Judgement
from yolov8_uq.metrics.scores import Scores
from yolov8_uq.text import csv_text, from_csv_text
from yolov8_uq.uncertainty.measures import MEASURES

AllScores = dict[str, dict[Condition, Scores]]
BOX = ["x1", "y1", "x2", "y2"]

HIGH, LOW = 1e6, -1e6
HEADLINE = dict(map=HIGH, pdq=HIGH, box_nll=LOW, energy_score=LOW, dece=LOW, auroc_score=HIGH)
BOX_SCORES = {f"box_nll{part}": LOW for part in ("", "_aleatoric", "_dfl", "_size")}
BOX_SCORES |= {f"coverage_{percent}": percent / 100 for percent in (50, 90, 95)}
GOALS = HEADLINE | BOX_SCORES | dict(mpc=HIGH, rpc=HIGH)
"""The scores on which methods are compared in pairs. The closer to its goal, the better."""

_CORRUPTED_MEAN = Condition("corrupted", 0)
"""Where `comparisons.csv` lists the mean difference over all corrupted conditions."""

# Each method is also compared with what it would have had for free.
_AGAINST_BASELINES = (
    ("box_nll", "box_nll_dfl"),
    ("box_nll", "box_nll_size"),
    ("box_nll_aleatoric", "box_nll_dfl"),
)
_INTERVAL = ["value", "low", "high"]


def results_table(scores: AllScores) -> pd.DataFrame:
    """A score that a method lacks and another has is an empty cell."""
    metrics: dict[Condition, dict[str, Estimate]] = defaultdict(dict)
    for conditions in scores.values():
        for condition, estimates in conditions.items():
            metrics[condition] |= dict.fromkeys(estimates, torch.tensor([torch.nan]))
    rows = [
        (method, *condition, metric, *summarise(estimate))
        for method, conditions in scores.items()
        for condition, estimates in conditions.items()
        for metric, estimate in (metrics[condition] | estimates).items()
    ]
    return pd.DataFrame(rows, columns=["method", "corruption", "severity", "metric", *_INTERVAL])


def comparisons_table(scores: AllScores) -> pd.DataFrame:
    """Paired differences: `metric` of `method` less `other_metric` of `other_method`."""
    rows = [(*names, *summarise(difference)) for names, difference in _differences(scores)]
    names = ["method", "other_method", "corruption", "severity", "metric", "other_metric"]
    return pd.DataFrame(rows, columns=[*names, *_INTERVAL])


def _differences(scores: AllScores) -> Iterator[tuple[tuple[object, ...], Estimate]]:
    pairs = [(a, b, metric, metric) for a, b in combinations(scores, 2) for metric in GOALS]
    rankings = [(f"auroc_{measure}", "auroc_confidence") for measure in ("score", *MEASURES)]
    pairs += [(name, name, *pair) for name in scores for pair in (*_AGAINST_BASELINES, *rankings)]
    for a, b, metric, other in pairs:
        differences = {
            condition: estimates[metric] - scores[b][condition][other]
            for condition, estimates in scores[a].items()
            if metric in estimates and other in scores[b].get(condition, ())
        }
        if corrupted := [d for condition, d in differences.items() if condition.severity]:
            differences[_CORRUPTED_MEAN] = torch.stack(corrupted).nanmean(0)
        for condition, difference in differences.items():
            yield (a, b, *condition, metric, other), difference


def match_rows(method: str, condition: Condition, judgement: Judgement) -> pa.Buffer:
    """A row for each detection and each unmatched object, as Parquet to save memory."""
    data, found, matches = judgement.dataset, judgement.found, judgement.matches
    truth, left = data.truth, np.setdiff1d(np.arange(len(data.truth)), matches.target)
    row, keys = np.r_[matches.target, left], {"method": method, **condition._asdict()}
    columns = {name: pa.repeat(value, len(row)) for name, value in keys.items()}
    files = pa.array(np.char.encode(data.paths, "utf-8", "backslashreplace"), pa.string())
    columns["file"] = files.take(np.r_[found.image, truth.image[left]])
    columns["class"] = np.take(data.classes, np.r_[found.labels, truth.labels[left]])
    outcome = np.r_[matches.correct + 2 * matches.ignored, 3 + truth.crowd[left]]
    columns["outcome"] = np.take(["wrong", "correct", "ignored", "missed", "crowd"], outcome)
    own = dict(zip(BOX, found.boxes.T, strict=True), score=found.scores, iou=matches.iou)
    for name, values in (own | {name: found.optional[name] for name in MEASURES}).items():
        columns[name] = np.pad(values, (0, len(left)), constant_values=np.nan)
    objects = dict(zip((f"object_{edge}" for edge in BOX), truth.boxes.numpy().T, strict=True))
    for name, column in (objects | {"annotation": data.origins.astype(str)}).items():
        columns[name] = pa.array(column).take(pa.array(row, mask=row < 0))
    pq.write_table(pa.table(columns), stream := pa.BufferOutputStream())
    return stream.getvalue()


def write_matches(file: Path, parts: list[pa.Buffer]) -> None:
    with atomic_write(file) as out, pq.ParquetWriter(out, pq.read_schema(parts[0])) as writer:
        for part in parts:
            writer.write_table(pq.read_table(part))


def write_table(table: pd.DataFrame, file: Path) -> None:
    """A missing value is an empty cell, never 0."""
    safe = table.map(csv_text).rename(columns=csv_text)
    write_text(file, safe.to_csv(index=False, float_format="%.6g", lineterminator="\n"))


def read_table(file: Path) -> pd.DataFrame:
    names = {"method": from_csv_text, "other_method": from_csv_text}
    return pd.read_csv(file, converters=names, na_values=[""], keep_default_na=False)


def overview(results: pd.DataFrame) -> str:
    """The thesis's columns and the main scores, for a terminal."""
    metrics = ["map", "detections_per_image", "mean_diameter", *MEASURES]
    metrics += ["box_nll", "auroc_score", "pdq"]
    rows, keys = results[results.metric.isin(metrics)], ["method", "corruption", "severity"]
    order = pd.MultiIndex.from_frame(rows[keys].drop_duplicates())
    table = rows.pivot(index=keys, columns="metric", values="value").reindex(order, columns=metrics)
    short = {"detections_per_image": "boxes", "mean_diameter": "diameter", "auroc_score": "auroc"}
    short |= {m: m.replace("aleatoric", "alea").replace("epistemic", "epi") for m in MEASURES}
    table = table.rename(columns=short).reset_index().rename_axis(columns=None)
    return table.to_string(index=False, na_rep="-", float_format=number)


def number(value: float, like: float | None = None) -> str:
    """About three significant digits, or as many decimals as `like` has, without an exponent."""
    decimals = sum(abs(value if like is None else like) < limit for limit in (1, 10, 100))
    return f"{value:z.{decimals}f}"
