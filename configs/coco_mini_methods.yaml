# The methods that start from a trained COCO detector, as docs/comparison.md prepares them.
# Give --data and --out.
corruptions: [gaussian_noise, motion_blur]
severities: 2
precision: auto
methods:
  single: {weights: runs/coco/aleatoric}
  head_dropout: {weights: runs/coco/tuned}
  control: {weights: runs/coco/control}
  last_layer_repulsive: {weights: runs/coco/last_layer_repulsive}
  last_layer_vi: {weights: runs/coco/last_layer_vi}
  swag: {weights: runs/coco/swag}
  tta: {weights: runs/coco/aleatoric, tta: {flip: true, scales: [0.8, 1, 1.25]}}
  distill: {weights: runs/coco/distill}
  bayesod: {weights: runs/coco/aleatoric, fusion: {rule: bayesod}}
