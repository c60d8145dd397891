"""The engine's processes as the front end sees them: placed, started, watched and routed to."""
