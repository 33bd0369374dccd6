"""What the tasks share that predict labels."""
