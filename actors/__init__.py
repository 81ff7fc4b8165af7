"""The Ray actors: thin shells around the packages below."""
