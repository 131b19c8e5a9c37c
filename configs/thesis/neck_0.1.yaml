__include__: single.yaml
out: runs/thesis/neck_0.1
dropout: {site: neck, p: 0.1}
