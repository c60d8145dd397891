"""The HTTP server: routes by topic, on top of the front end."""
