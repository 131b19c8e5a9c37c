# YOLOv8n from scratch on BCCD: a few minutes on two cores. Give --data and --out.
epochs: 60
image_size: 320
batch_size: 16
optimizer:
  name: adamw
  lr: 0.002
aleatoric:
  min_iou: 0  # as in the thesis
