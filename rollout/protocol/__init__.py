"""Settings, and the records that cross between processes. Every other folder may import these."""
