"""Values that several layers must agree on."""

VERSION = "0.1.0"

# Tokens per page of the KV cache. The CPU's attention holds a page's keys as one vector.
PAGE_SIZE = 16
