"""The pod's side of podtrain."""
