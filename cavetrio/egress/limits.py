"""What one call may take from the proxy. Times are seconds."""

CONNECTIONS = 128
PIPES = 8  # tunnel directions that splice at once, two descriptors each; the others copy
LOOKUPS = 4  # at once, each on a thread
NAMES = 4096

HEAD_BYTES = 64 << 10  # an HTTP head, or a TLS hello
INTERIM_RESPONSES = 100
HELD_BYTES = 1 << 20  # of a compressed body, while it is searched for secrets

HEAD_TIME = 30.0  # from the first byte of a head or hello to its last
CONNECT_TIME = 30.0
STALL_TIME = 600.0  # without a byte either way; a language model can think for minutes
LINGER_TIME = 1.0
LOOKUP_TIME_BEHIND_PROXY = 2.0
LOOKUP_LIFETIME = 60.0
