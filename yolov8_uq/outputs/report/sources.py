"""What a report is drawn from, and what it is made of."""

import logging
import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure
from tqdm import tqdm

from yolov8_uq.data.corruptions import CLEAN
from yolov8_uq.metrics.bootstrap import Bootstrap
from yolov8_uq.metrics.judgement import Judgement
from yolov8_uq.metrics.regions import true_regions
from yolov8_uq.outputs.report.style import Styles, distinct_styles
from yolov8_uq.study.results import comparisons_table, read_table, results_table
from yolov8_uq.study.scoring import score_method
from yolov8_uq.study.study import Method, Study
from yolov8_uq.study.sweeps import fusion_variants, sweep, threshold_variants
from yolov8_uq.uncertainty.measures import MEASURES

log = logging.getLogger(__name__)

_SWEPT_CORRUPTIONS = 2


class ReportItem(NamedTuple):
    name: str
    """Of its files: plain ASCII, never a user's text."""
    title: str
    caption: str
    content: Figure | pd.DataFrame

    @property
    def files(self) -> list[str]:
        if isinstance(self.content, Figure):
            return [f"figures/{self.name}.pdf", f"figures/{self.name}.png"]
        return [f"tables/{self.name}.csv", f"tables/{self.name}.tex"]


@dataclass
class ReportData:
    study: Study
    swept_names: tuple[str, ...] = ()

    @cached_property
    def tables(self) -> list[pd.DataFrame]:
        """`results.csv` and `comparisons.csv`, with any measure that was registered since."""
        stored = [read_table(self.study.folder / f"{n}.csv") for n in ("results", "comparisons")]
        if not (new := MEASURES.keys() - set(stored[0].metric)):
            return stored
        log.info("Scoring %s for this report; run evaluate again to keep it", ", ".join(new))
        methods = self.study.methods
        regions = true_regions(methods[0].dataset)
        bootstrap = Bootstrap(len(self.study.dataset))
        scores = {m.name: score_method(m, regions, bootstrap)[0] for m in methods}
        fresh = results_table(scores), comparisons_table(scores)
        theirs = (t[t.metric.str.contains("|".join(map(re.escape, new)))] for t in fresh)
        pairs = zip(stored, theirs, strict=True)
        return [pd.concat([old, now[~now.metric.isin(old.metric)]]) for old, now in pairs]

    @cached_property
    def scores(self) -> pd.DataFrame:
        """A row for each method and condition, and three columns for each score."""
        table = self.tables[0].pivot(index=["method", "corruption", "severity"], columns="metric")
        table.columns = [f"{name} {part}".removesuffix(" value") for part, name in table.columns]
        return table.reindex(list(self.styles), level="method").copy().reset_index()

    @cached_property
    def clean(self) -> pd.DataFrame:
        return self.scores[self.scores.corruption == CLEAN.corruption].set_index("method")

    def rankers(self, prefix: str) -> list[str]:
        """The measures that have a score of this kind, without the free baselines."""
        extras = (n for n in ("feature_distance", "novelty") if prefix + n in self.scores)
        return ["score", *MEASURES, *extras]

    @cached_property
    def judgements(self) -> dict[str, Judgement]:
        """Each method's detections on clean images."""
        return {method.name: method.judge(CLEAN) for method in self.study.methods}

    @cached_property
    def styles(self) -> Styles:
        """Each method's colour and marker, the same in every figure."""
        return distinct_styles([method.name for method in self.study.methods])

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
