"""`download --merge` writes a folder to serve from or to publish."""
