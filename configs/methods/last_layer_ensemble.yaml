# Five sets of last layers on a trained detector. Give --weights, --data and --out.
freeze: detector
optimizer: {warmup_epochs: 1}
last_layer_ensemble: {heads: 5}
