"""One file per method. Importing a file registers what it defines."""
