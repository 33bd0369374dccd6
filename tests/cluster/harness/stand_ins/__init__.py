"""Stand-ins for the controllers that the private cluster lacks."""
