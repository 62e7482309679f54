"""The MCP server, and adapters for agent frameworks.

They run in the caller's process, which is the host, and are trusted. They may import `api`,
`session` and what those import, but no other adapter.
"""
