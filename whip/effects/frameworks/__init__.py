"""Hooks that route the tool calls of agent frameworks and MCP clients to the current scope."""
