"""Where a Machine comes from: this host, saved output or a simulation."""
