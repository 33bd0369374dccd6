"""The user's side of podtrain."""
