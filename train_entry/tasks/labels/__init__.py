"""The checks, the objectives and the distillation of the tasks that choose labels."""
