"""A study's methods in one table: quality beside the first method, against what each costs.

python -m benchmarks.methods STUDY
"""

import sys
from pathlib import Path

from benchmarks.timing import Table
from yolov8_uq.study.results import read_table
from yolov8_uq.study.sampling import seconds_per_image
from yolov8_uq.study.study import Study

COLUMNS = {
    "mAP": ("clean", "map"),
    "Box NLL": ("clean", "box_nll"),
    "AUROC": ("clean", "auroc_score"),
    "PDQ": ("clean", "pdq"),
    "Corrupted mAP": ("corrupted", "map"),
    "Corrupted NLL": ("corrupted", "box_nll"),
}


def main(folder: Path) -> None:
    study, results = Study.open(folder), read_table(folder / "results.csv")
    pairs = read_table(folder / "comparisons.csv")
    first, *others = study.methods
    pairs = pairs[pairs.method == first.name]
    pairs = pairs.set_index(["other_method", "corruption", "metric", "other_metric"]).sort_index()
    own = results[results.method == first.name]
    own = own.assign(corruption=own.corruption.where(own.severity == 0, "corrupted"))
    own = own.groupby(["corruption", "metric"]).value.mean()

    def change(*key: str) -> str:
        """Bold where the paired interval leaves out 0."""
        value, low, high = -pairs.loc[key, ["value", "high", "low"]]
        digits = 2 if key[2] == "box_nll" else 3
        mark = "**" if low > 0 or high < 0 else ""
        return f"{mark}{value:+.{digits}f}{mark} ± {(high - low) / 2:.{digits}f}"

    table = Table("Method", *COLUMNS, "Inference")
    table.add(first.name, *(f"{own[key]:.3f}" for key in COLUMNS.values()), 1)
    for method in others:
        changes = [change(method.name, *key, key[1]) for key in COLUMNS.values()]
        cost = seconds_per_image(method.store) / seconds_per_image(first.store)
        table.add(method.name, *changes, f"{cost:.1f}")
    for source in ("dfl", "size"):
        changes = [
            change(first.name, *key, f"box_nll_{source}") if key[1] == "box_nll" else ""
            for key in COLUMNS.values()
        ]
        table.add(f"{first.name}, spread from {source}", *changes, 1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
