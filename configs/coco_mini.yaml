# One pass against head dropout, for a COCO detector with a fitted aleatoric head.
# Give --data and --out, and see docs/results.md for the run that it names.
corruptions: thesis
methods:
  single:
    weights: runs/coco/aleatoric
  head_0.3:
    weights: runs/coco/aleatoric
    dropout: {site: head, p: 0.3}
    dropout_mode: full
  head_0.3_spread:
    weights: runs/coco/aleatoric
    dropout: {site: head, p: 0.3}
