"""Following requests: a log line and a trace for each, and counts of HTTP statuses."""
