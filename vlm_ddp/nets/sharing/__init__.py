"""Looking at each image once: the vision tower's cache, and a prefix that questions share."""
