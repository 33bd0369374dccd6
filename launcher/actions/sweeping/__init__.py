"""`podtrain sweep` runs trials that are ordinary runs, which Optuna chooses and prunes."""

# Other verbs look for these names, and must not wait for Optuna to be imported.
SWEEP_FILE = "sweep.json"
TRIALS = "trials"
