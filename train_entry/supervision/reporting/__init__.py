"""What a supervisor tells of its workers: the log, the progress bar and Prometheus."""
