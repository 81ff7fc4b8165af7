"""Images in chats: from a URL to pixels, and to their places in the prompt."""
