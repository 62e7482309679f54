"""Profiles and the decisions made from them. No processes, no sockets; imports only language."""
