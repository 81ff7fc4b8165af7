"""Running a planned step on one device."""
