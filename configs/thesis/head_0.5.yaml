__include__: single.yaml
out: runs/thesis/head_0.5
dropout: {site: head, p: 0.5}
