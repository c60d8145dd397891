"""Routes that sample, embed and tokenise."""
