"""OpenAI's Responses, and the store that keeps them."""
