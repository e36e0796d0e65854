"""Images, partitions, test streams, corruptions and views."""
