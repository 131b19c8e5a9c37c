"""Finding wrong labels, by learning from errors that are planted in copies of the same labels."""
