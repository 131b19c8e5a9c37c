__include__: single.yaml
out: runs/thesis/head_0.3
dropout: {site: head, p: 0.3}
