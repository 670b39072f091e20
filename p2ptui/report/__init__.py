"""A snapshot in words: the lines that the interface and the text reports share."""
