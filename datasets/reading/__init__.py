"""What the dataset loaders share: downloads, split files, folder layouts and tables."""
