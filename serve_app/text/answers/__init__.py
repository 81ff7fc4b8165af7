"""What an answer is held to, and reading it as reasoning, content and tool calls."""
