"""The default fusion rule beside others, on a data set's test split.

python -m benchmarks.fusion_rules DATA MEMBER.pt MEMBER.pt ...
"""

import sys
from dataclasses import replace

import torch
from ensemble_boxes import weighted_boxes_fusion
from scipy import sparse
from torch import Tensor

from yolov8_uq import Ensemble, FusionConfig, Predictor, load_model
from yolov8_uq.data.dataset import Dataset
from yolov8_uq.data.formats import load_dataset
from yolov8_uq.metrics.coco_map import coco_map
from yolov8_uq.ops.boxes import clip
from yolov8_uq.ops.groups import top_within
from yolov8_uq.ops.overlaps import join_pairs, overlaps_within
from yolov8_uq.structures import Boxes, Samples
from yolov8_uq.uncertainty import rules
from yolov8_uq.uncertainty.samplers import Sampler


def mutual_best(samples: Samples, group: Tensor, iou_threshold: float) -> Tensor:
    """Union-find over pairs in which each box is the other's best match in its sample."""
    a, b, overlap = join_pairs(overlaps_within(samples.boxes, group, iou_threshold), samples.scores)
    same_label = samples.labels[a] == samples.labels[b]
    fits = same_label | (overlap >= rules.OTHER_LABEL_IOU)
    keep = fits & (samples.sample[a] != samples.sample[b])
    a, b, affinity = a[keep], b[keep], (overlap + same_label)[keep]
    votes = torch.zeros(len(a))
    slots = torch.cat([a, b]) * samples.count + samples.sample[torch.cat([b, a])]
    chosen = top_within(slots, affinity.repeat(2), 1)
    mutual = votes.index_add_(0, chosen % max(len(a), 1), torch.ones(len(chosen))) == 2
    graph = sparse.coo_array((votes[mutual], (a[mutual], b[mutual])), (len(samples),) * 2)
    return torch.from_numpy(sparse.csgraph.connected_components(graph, directed=False)[1]).long()


class AnchorMean(Sampler):
    """Averages the members at each anchor, before a single NMS."""

    def __init__(self, ensemble: Ensemble) -> None:
        super().__init__(ensemble.spec, count=1, identity="anchor mean")
        self.members = ensemble.members

    def forward(self, images, min_score, seeds):
        parts = [member(images, 0, seeds) for member in self.members]
        probs = torch.stack([part.class_probs for part in parts]).mean(0)
        boxes = torch.stack([part.boxes for part in parts]).mean(0)
        scores, labels = probs.max(1)
        return replace(parts[0], boxes=boxes, class_probs=probs, scores=scores, labels=labels)


def wbf(members: list[Boxes], dataset: Dataset) -> Boxes:
    """Weighted Boxes Fusion, at its default settings, of each member's own detections."""
    fused = []
    for image, size in enumerate(dataset.sizes):
        own = [member[member.image == image] for member in members]
        boxes, scores, labels = map(
            torch.tensor,
            weighted_boxes_fusion(
                [(rows.boxes / size.tile(2)).tolist() for rows in own],
                [rows.scores.tolist() for rows in own],
                [rows.labels.tolist() for rows in own],
            ),
        )
        boxes = clip(boxes.float() * size.tile(2), size)
        fused.append(Boxes(torch.full((len(boxes),), image), boxes, labels.long(), scores.float()))
    return Boxes.cat(fused)


def main(data: str, *files: str) -> None:
    models = [load_model(file) for file in files]
    dataset = load_dataset(data, "test").with_classes(models[0].spec.classes)
    images = [dataset.image(index) for index in range(len(dataset))]
    rules.RULES["mutual_best"] = rules.Rule(mutual_best)

    def detect(source, **fusion) -> Boxes:
        predictor = Predictor(source, device="cpu", fusion=FusionConfig(**fusion))
        return predictor.sample(images, map_boxes=300).ranked

    def show(name: str, found: Boxes) -> None:
        scores = coco_map(found, dataset.truth, len(dataset), len(dataset.classes))
        print(f"| {name} | {scores['map']:.4f} | {scores['map50']:.4f} |", flush=True)

    print("| Rule | mAP | mAP50 |\n|---|---|---|")
    members, ensemble = [detect(model) for model in models], Ensemble(models)
    for index, found in enumerate(members):
        show(f"Member {index} alone", found)
    show("Weighted Boxes Fusion", wbf(members, dataset))
    show("The thesis's union-find", detect(ensemble, rule="union_find", absent="ignored"))
    show("Union-find over mutual best matches", detect(ensemble, rule="mutual_best"))
    show("Mean per anchor, before NMS", detect(AnchorMean(ensemble)))
    show("Matching (the default)", detect(ensemble))
    show("Matching without consensus", detect(ensemble, consensus=0))


if __name__ == "__main__":
    main(*sys.argv[1:])
