# The thesis's study of the models that the other files here train. Give --data.
out: runs/thesis/study
corruptions: thesis
severities: [1, 2, 3, 4, 5]
fusion:
  rule: union_find
  iou: 0.5
  consensus: 0.5
  absent: ignored
  entropy: softmax
  aleatoric_coordinates: xywh
methods:
  single: {weights: runs/thesis/single, aleatoric_fallback: false}
  ensemble: {weights: runs/thesis/ensemble, aleatoric_fallback: false}
  head_0.3: {weights: runs/thesis/head_0.3, aleatoric_fallback: false}
  head_0.1: {weights: runs/thesis/head_0.1, aleatoric_fallback: false}
  head_0.5: {weights: runs/thesis/head_0.5, aleatoric_fallback: false}
  neck_0.1: {weights: runs/thesis/neck_0.1, aleatoric_fallback: false}
  neck_0.3: {weights: runs/thesis/neck_0.3, aleatoric_fallback: false}
  neck_0.5: {weights: runs/thesis/neck_0.5, aleatoric_fallback: false}
  backbone_0.1: {weights: runs/thesis/backbone_0.1, aleatoric_fallback: false}
  backbone_0.3: {weights: runs/thesis/backbone_0.3, aleatoric_fallback: false}
  backbone_0.5: {weights: runs/thesis/backbone_0.5, aleatoric_fallback: false}
