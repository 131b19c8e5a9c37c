"""What a report is drawn from, and what it is made of."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure
from tqdm import tqdm

from yolov8_uq.data.corruptions import CLEAN
from yolov8_uq.metrics.judgement import Judgement
from yolov8_uq.study.results import read_table
from yolov8_uq.study.study import Method, Study
from yolov8_uq.study.sweeps import fusion_variants, sweep, threshold_variants

_SWEPT_CORRUPTIONS = 2


class ReportItem(NamedTuple):
    name: str
    """Of its files: plain ASCII, never a user's text."""
    title: str
    caption: str
    content: Figure | pd.DataFrame


@dataclass
class ReportData:
    study: Study
    swept_names: tuple[str, ...] = ()

    @cached_property
    def results(self) -> pd.DataFrame:
        return read_table(self.study.folder / "results.csv")

    @cached_property
    def comparisons(self) -> pd.DataFrame:
        return read_table(self.study.folder / "comparisons.csv")

    @cached_property
    def clean(self) -> pd.DataFrame:
        """The value, low and high on clean images, by (method, metric)."""
        rows = self.results[self.results.corruption == CLEAN.corruption]
        return rows.set_index(["method", "metric"])

    @cached_property
    def judgements(self) -> dict[str, Judgement]:
        """Each method's detections on clean images."""
        return {method.name: method.judge(CLEAN) for method in self.study.methods}

    @property
    def names(self) -> list[str]:
        return [method.name for method in self.study.methods]

    @property
    def corruptions(self) -> list[str]:
        return list(dict.fromkeys(c.corruption for c in self.study.conditions if c != CLEAN))

    @property
    def swept_corruptions(self) -> list[str]:
        return self.corruptions[:_SWEPT_CORRUPTIONS]

    @cached_property
    def swept(self) -> list[Method]:
        """Unless named, the first ensemble and the first other sampler, as in the thesis."""
        if self.swept_names:
            return [method for method in self.study.methods if method.name in self.swept_names]
        sampled = [method for method in self.study.methods if method.samples_per_image > 1]
        ensembles = [method for method in sampled if len(method.checkpoints) > 1]
        others = [method for method in sampled if len(method.checkpoints) <= 1]
        return ensembles[:1] + others[:1] or self.study.methods[:1]

    @cached_property
    def sweeps(self) -> pd.DataFrame:
        tables, swept = [], {method.name for method in self.swept}
        swept_under = {CLEAN.corruption, *self.swept_corruptions}
        for method in tqdm(self.study.methods, "sweeping", unit="method", disable=None):
            for condition in method.conditions:
                variants = list(fusion_variants(method))
                if method.name in swept and condition.corruption in swept_under:
                    variants += threshold_variants(method, condition)
                if variants:
                    tables.append(sweep(method, condition, variants))
        return pd.concat(tables, ignore_index=True)


def along_severity(table: pd.DataFrame, corruption: str) -> pd.DataFrame:
    """The rows of one corruption, with clean images as its severity 0."""
    rows = table[table.corruption.isin([CLEAN.corruption, corruption])]
    return rows.sort_values("severity", kind="stable")
