"""What the tasks share whose model is a transformers one."""
