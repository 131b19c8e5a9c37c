# A mean-field Gaussian over a trained detector's last layers. Give --weights, --data and --out.
freeze: detector
optimizer: {warmup_epochs: 1}
last_layer_vi: {samples: 20}
