"""Using a finished run: predictions, the portable export, and a look inside."""
