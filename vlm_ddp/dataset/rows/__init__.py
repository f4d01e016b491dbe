"""What the keys of a row mean, in each format."""
