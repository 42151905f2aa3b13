"""The stdio adapter: a process between a client and the server that it would have started."""

STDIO_EXCHANGE_ID = 1  # all traffic on the pipes of the one server
