"""The main functions of the processes: a pod's first, a worker, and the verbs that need torch."""
