"""The manual's generated reference, its site, and its tutorial as a script."""
