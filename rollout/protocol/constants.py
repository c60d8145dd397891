"""Values that several layers must agree on."""

VERSION = "0.1.0"

# Tokens per page of the KV cache. The CPU's attention holds a page's keys as one vector.
PAGE_SIZE = 16
# A GPU reads keys in aligned blocks of at most so many, and a weight of zero would not hide a NaN.
KEY_BLOCK = 128
SCORING_ROWS = 48  # prompt positions whose logits exist at once
