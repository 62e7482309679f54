"""Trusted: the one engine. Imports broker, gateway, output, policy and wire."""
