"""How the devices are wired, and what the wires can carry."""
