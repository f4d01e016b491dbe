"""What a first reader of the four scripts can skip, one concept a file."""
