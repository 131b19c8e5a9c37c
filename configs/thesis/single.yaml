# The thesis's training recipe, and its benchmark model (Table 5.1). Give --data.
out: runs/thesis/single
size: n
epochs: 100
image_size: 640
batch_size: 64
accumulate: 4  # passes of 16 images; under torchrun, divide by the number of ranks
seed: 100
validate_every: 1
optimizer:
  name: sgd
  lr: 0.01
  momentum: 0.937
  weight_decay: 0.0005  # Ultralytics' default, which the thesis prints as 0.005
  warmup_bias_lr: 0.0  # as Ultralytics' automatic optimiser sets it
loss:
  min_side_px: 0
aleatoric:
  head: xywh
  coupled: true
  weight: 0.1
  min_iou: 0
