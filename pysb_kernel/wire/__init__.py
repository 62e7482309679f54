"""Frames and the data-only value codec. No I/O; imports nothing else of ours."""
