"""One HTML page from a study's folder, with each figure and table also as files for a paper."""
