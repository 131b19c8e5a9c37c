__include__: single.yaml
out: runs/thesis/neck_0.5
dropout: {site: neck, p: 0.5}
