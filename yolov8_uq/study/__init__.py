"""The jobs that put the parts together: evaluate, calibrate, predict, report and the demo."""
