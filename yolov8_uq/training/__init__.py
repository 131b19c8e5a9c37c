"""Training: the assigner, the losses, the optimiser and the loop."""
