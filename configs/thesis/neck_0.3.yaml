__include__: single.yaml
out: runs/thesis/neck_0.3
dropout: {site: neck, p: 0.3}
