"""A rank's process: its start-up, its step loop, and its links to the front end and other ranks."""
