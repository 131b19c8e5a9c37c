__include__: single.yaml
out: runs/thesis/head_0.1
dropout: {site: head, p: 0.1}
