"""An ingress's links to the engines: routing requests, and carrying them through faults."""
