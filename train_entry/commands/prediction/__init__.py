"""`predict --output`: processes write numbered parts, which are then joined into one file."""
