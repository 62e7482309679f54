"""Trusted: the MCP server and agent-framework adapters over session."""
