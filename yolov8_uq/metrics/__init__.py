"""Scores against ground truth, each a pure function of detections and labels."""
