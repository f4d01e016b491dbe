"""Each lesson makes one common mistake on purpose. See docs/lessons.md."""
