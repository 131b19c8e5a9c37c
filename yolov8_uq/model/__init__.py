"""The network, its dropout, and the files that it is stored in."""
