"""The user's functions that score completions, as `validation.scorers` names them. No module here imports torch."""
