# Every method on BCCD, of the models that docs/comparison.md trains. Give --data.
out: runs/bccd/methods
corruptions: thesis
severities: 3
precision: auto
methods:
  single: {weights: runs/bccd/five/member_0}
  ensemble: {weights: runs/bccd/five}
  head_dropout: {weights: runs/bccd/head_0.1}
  control: {weights: runs/bccd/control}
  last_layer_ensemble: {weights: runs/bccd/last_layer_ensemble}
  last_layer_repulsive: {weights: runs/bccd/last_layer_repulsive}
  last_layer_vi: {weights: runs/bccd/last_layer_vi}
  swag: {weights: runs/bccd/swag}
  tta: {weights: runs/bccd/five/member_0, tta: {flip: true, scales: [0.8, 1, 1.25]}}
  distill: {weights: runs/bccd/distill}
  distill_tuned: {weights: runs/bccd/distill_tuned}
  trained_longer: {weights: runs/bccd/longer}
  bayesod: {weights: runs/bccd/five/member_0, fusion: {rule: bayesod}}
