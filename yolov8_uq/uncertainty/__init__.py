"""From a detector to uncertainty: sample, suppress, fuse and measure."""
