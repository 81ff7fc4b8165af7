"""A file for each kind of drafter that has weights, which checks it against its target."""
