"""What every dialect translates to: one request, and one stream of typed events."""
