# Every method on BCCD, of the models that docs/comparison.md trains. Give --data.
out: runs/bccd/methods
corruptions: thesis
severities: 3
precision: bfloat16
methods:
  single: {weights: runs/bccd/ensemble/member_0}
  ensemble: {weights: runs/bccd/ensemble}
  head_dropout: {weights: runs/bccd/head_0.1}
  last_layer_ensemble: {weights: runs/bccd/last_layer_plain}
  last_layer_repulsive: {weights: runs/bccd/last_layer_ensemble}
  last_layer_vi: {weights: runs/bccd/last_layer_vi}
  swag: {weights: runs/bccd/swag}
  tta: {weights: runs/bccd/ensemble/member_0, tta: {flip: true, scales: [0.8, 1, 1.25]}}
  distill: {weights: runs/bccd/distill}
  bayesod: {weights: runs/bccd/ensemble/member_0, fusion: {rule: bayesod}}
