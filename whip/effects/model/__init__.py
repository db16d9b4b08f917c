"""Model calls: the fixture, OpenAI-compatible servers and Anthropic."""
