"""The ingresses' own way in for HTTP, which `stillup serve` uses in place of Serve's proxy."""
