"""podtrain beside its peers: `make bench`."""
