"""The verbs that work on stored run folders."""
