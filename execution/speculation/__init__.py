"""Speculative decoding: guessing the next few tokens, and verifying them in one step."""
