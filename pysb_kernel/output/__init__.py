"""The filter on all that a browser renders. No I/O; imports only wire."""
