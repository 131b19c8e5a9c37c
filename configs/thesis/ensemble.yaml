# The Deep Ensemble. In a job array, add --member with the task's index.
__include__: single.yaml
out: runs/thesis/ensemble
members: 20
seed: 0
