"""Deciding what each step computes, and what follows a fault. No torch, no Ray."""
