# The thesis's study on BCCD, of the models that docs/results.md trains. Give --data.
out: runs/bccd/study
corruptions: thesis
precision: auto
methods:
  single: {weights: runs/bccd/ensemble/member_0}
  ensemble: {weights: runs/bccd/ensemble}
  head_0.3: {weights: runs/bccd/head_0.3}
  head_0.1: {weights: runs/bccd/head_0.1}
  head_0.5: {weights: runs/bccd/head_0.5}
  neck_0.1: {weights: runs/bccd/neck_0.1}
  neck_0.3: {weights: runs/bccd/neck_0.3}
  neck_0.5: {weights: runs/bccd/neck_0.5}
  backbone_0.1: {weights: runs/bccd/backbone_0.1}
  backbone_0.3: {weights: runs/bccd/backbone_0.3}
  backbone_0.5: {weights: runs/bccd/backbone_0.5}
