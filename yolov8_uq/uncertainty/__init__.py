"""From a detector to uncertainty: sample, suppress, cluster, fuse, measure, calibrate."""
