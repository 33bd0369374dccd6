"""How the pods of a job agree on who trains. Nothing here imports torch or starts a process."""
