"""`podtrain sweep`: trials that are ordinary runs, chosen and pruned by Optuna."""
