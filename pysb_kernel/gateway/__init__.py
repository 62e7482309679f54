"""The gateway process: it carries connections, checks their TLS and HTTP, and puts in secrets.

It is trusted with what passes on the connections that the host gives it, and with their secrets.
`jail` leaves it no way to make a connection, so it is not trusted with where they lead.
It may import policy, wire and the Linux primitives. Nothing else imports it.
"""
