"""Each lesson makes one common mistake, and prints the wrong number beside the right one. See docs/lessons.md."""
