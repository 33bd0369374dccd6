"""`podtrain sweep` runs trials that are ordinary runs, which Optuna chooses and prunes."""
