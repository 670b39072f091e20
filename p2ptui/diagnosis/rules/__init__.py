"""One small pure function for each finding id."""
