"""What the cluster tests are written with. It works on any cluster that `settings` describes."""
