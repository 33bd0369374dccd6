"""What a start checks and settles before it may write a run folder."""
