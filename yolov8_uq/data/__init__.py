"""Images and annotations: reading, augmenting, corrupting and generating them."""
