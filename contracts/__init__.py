"""Settings, errors, and the records that cross process boundaries."""
