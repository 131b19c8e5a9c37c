"""A study: several methods under several conditions, sampled, stored and scored."""
