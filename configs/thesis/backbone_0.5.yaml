__include__: single.yaml
out: runs/thesis/backbone_0.5
dropout: {site: backbone, p: 0.5}
