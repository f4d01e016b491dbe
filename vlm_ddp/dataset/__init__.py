"""From files and Hub repositories to examples, and their splits and mixtures."""
