"""Numbers that the front end, the scheduler and the kernels must agree on."""

# Tokens per page of the KV cache. The CPU's attention holds a page's keys as one vector.
PAGE_SIZE = 16
