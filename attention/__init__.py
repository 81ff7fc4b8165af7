"""The attention interface, its backends, and the choice among them."""
