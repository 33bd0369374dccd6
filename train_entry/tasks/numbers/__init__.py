"""The checks and the objective of the tasks that predict numbers."""
