"""The sample store: Parquet files, one per chunk of images, in folders that pandas reads whole.

    store/KEY/samples/corruption=fog/severity=3/00012.parquet    each sample's boxes after NMS
    store/KEY/ranked/corruption=fog/severity=3/00012.parquet     the fused boxes that mAP needs
    store/KEY/appearance/ and weak/                              with a calibration, the `Context`

KEY is a digest of the weights, images and settings that decide the samples. A file that exists is
finished. Whether today's code would still write the same is for `sampling` to check.
"""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from yolov8_uq.data.corruptions import Condition
from yolov8_uq.errors import InputError, require
from yolov8_uq.files import atomic_write
from yolov8_uq.hardware import on_all_cores
from yolov8_uq.predictor import Sampled
from yolov8_uq.structures import FIELDS, Appearance, Boxes, Context, Samples

VERSION = 2
"""In version 1 every optional column was there. Its files are read in the same way."""
_BATCH_ROWS = 2**14
T = TypeVar("T")


@dataclass(frozen=True)
class SampleStore:
    folder: Path
    chunks: int

    @classmethod
    def named_after(cls, identity: dict[str, Any], study: Path, chunks: int) -> Self:
        key = hashlib.sha256(json.dumps([1, identity], sort_keys=True).encode()).hexdigest()
        return cls(study / "store" / key[:16], chunks)

    def has(self, condition: Condition, chunk: int) -> bool:
        return all(self._file(kind, condition, chunk).exists() for kind in ("ranked", "samples"))

    def bytes_of(self, condition: Condition, chunk: int) -> int:
        return sum(self._file(k, condition, chunk).stat().st_size for k in ("ranked", "samples"))

    def write(self, condition: Condition, chunk: int, sampled: Sampled) -> None:
        samples, ranked, context = sampled
        for kind, rows in context._asdict().items() if context else ():
            _write(self._file(kind, condition, chunk), rows.tensors(), 1)
        columns = samples.tensors()
        # Class vectors are most of the store, and half precision holds a logit to 0.05%.
        if "class_probs" in columns:
            columns["class_logits"] = columns.pop("class_probs").logit().half()
        _write(self._file("ranked", condition, chunk), ranked.tensors(), 1)
        _write(self._file("samples", condition, chunk), columns, samples.count)

    def batches(self, condition: Condition, rows: int) -> list[list[int]]:
        """The chunks, in runs of about `rows` boxes. One alone is too small to work on quickly."""
        sizes = np.zeros(self.chunks, int)
        for chunk in range(self.chunks):
            with _opened(self._file("samples", condition, chunk)) as parquet:
                sizes[chunk] = parquet.metadata.num_rows
        starts = np.flatnonzero(np.diff((sizes.cumsum() - sizes) // rows)) + 1
        return [run.tolist() for run in np.split(np.arange(self.chunks), starts)]

    def apply(self, function: Callable[[Samples], T], condition: Condition) -> list[T]:
        """`function` of the samples of some images at a time."""

        def work(chunks: list[int]) -> T:
            return function(Samples.cat([self.samples_of(condition, chunk) for chunk in chunks]))

        return on_all_cores(work, self.batches(condition, _BATCH_ROWS))

    def samples_of(self, condition: Condition, chunk: int) -> Samples:
        columns, count = _read(self._file("samples", condition, chunk))
        if "class_logits" in columns:
            # By way of float64, so that equal logits give equal probabilities wherever they lie.
            probs = columns["class_logits"].double().sigmoid().float()
            scores = columns["scores"][:, None]
            columns["class_probs"] = probs.minimum(scores.nextafter(torch.zeros(()))).scatter_(
                1, columns["labels"][:, None], scores
            )
        optional = {
            name: columns[name].view(-1, 4, 4) if field.edge_axes == 2 else columns[name]
            for name, field in FIELDS.items()
            if name in columns
        }
        required = {n: columns[n] for n in ("image", "boxes", "labels", "scores", "sample")}
        return Samples(optional, **required, count=count)

    def ranked(self, condition: Condition) -> Boxes:
        return Boxes.merge(on_all_cores(partial(self.ranked_of, condition), range(self.chunks)))

    def ranked_of(self, condition: Condition, chunk: int) -> Boxes:
        return Boxes(**_read(self._file("ranked", condition, chunk))[0])

    def context(self, condition: Condition) -> Context:
        def read(kind: str, chunk: int) -> dict[str, Tensor]:
            return _read(self._file(kind, condition, chunk))[0]

        chunks = range(self.chunks)
        return Context.merge(
            [Context(Appearance(**read("appearance", n)), Boxes(**read("weak", n))) for n in chunks]
        )

    def _file(self, kind: str, condition: Condition, chunk: int) -> Path:
        partition = f"corruption={condition.corruption}/severity={condition.severity}"
        return self.folder / kind / partition / f"{chunk:05}.parquet"


def _write(file: Path, columns: dict[str, Tensor], count: int) -> None:
    arrays = {}
    for name, column in columns.items():
        array = pa.array(column.flatten().numpy())
        width = column.shape[1:].numel()
        arrays[name] = pa.FixedSizeListArray.from_arrays(array, width) if column.ndim > 1 else array
    table = pa.table(arrays, metadata={"version": str(VERSION), "count": str(count)})
    with atomic_write(file) as stream:
        pq.write_table(
            table, stream, compression="zstd", use_dictionary=False, use_byte_stream_split=True
        )


@contextmanager
def _opened(file: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(file) as parquet:
            yield parquet
    except (OSError, pa.ArrowInvalid):
        raise InputError(f"{file}: missing or damaged; delete it and run evaluate again") from None


def _read(file: Path) -> tuple[dict[str, Tensor], int]:
    with _opened(file) as parquet:
        table = parquet.read(use_threads=False)
    version = int(table.schema.metadata[b"version"])
    require(version <= VERSION, f"{file}: format version {version} needs a newer yolov8_uq")
    columns = {}
    for name in table.column_names:
        array = table[name].combine_chunks()
        if pa.types.is_fixed_size_list(array.type):
            values = np.array(array.flatten()).reshape(-1, array.type.list_size)
        else:
            values = np.array(array)
        columns[name] = torch.from_numpy(values)
    return columns, int(table.schema.metadata[b"count"])
