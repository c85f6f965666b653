"""The prompt cache: names, the index, and the disk tier."""
