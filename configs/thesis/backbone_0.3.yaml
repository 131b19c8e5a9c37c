__include__: single.yaml
out: runs/thesis/backbone_0.3
dropout: {site: backbone, p: 0.3}
