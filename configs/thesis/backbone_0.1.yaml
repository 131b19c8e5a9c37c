__include__: single.yaml
out: runs/thesis/backbone_0.1
dropout: {site: backbone, p: 0.1}
