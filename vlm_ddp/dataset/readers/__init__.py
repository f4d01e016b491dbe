"""From a file or a folder to rows, with every value as it was typed."""
