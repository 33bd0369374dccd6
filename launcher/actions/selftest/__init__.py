"""`selftest` starts the checks here or as a job, follows them, writes the report and cleans up."""
