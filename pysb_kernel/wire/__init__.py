"""What every process shares: frames, the one transport, messages and the data-only codec.

It opens nothing, and imports nothing else of ours. A `Link` uses the stream that it is given.
"""
