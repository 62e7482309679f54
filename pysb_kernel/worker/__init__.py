"""The untrusted side, which runs cell code. Imports only language, policy and wire."""
