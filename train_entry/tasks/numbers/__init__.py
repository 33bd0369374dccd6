"""What the tasks share that predict numbers."""
