# Trains a detector further at a constant learning rate, and fits a Gaussian to its weights.
# Give --weights, --data and --out.
epochs: 12
optimizer: {lr: 0.0005, final_lr_share: 1, warmup_epochs: 1}
augment: {mosaic: 0}
swag: {skip_epochs: 2, rank: 10, samples: 10}
