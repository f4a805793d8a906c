"""The mechanics of soft bodies, and the ways from one of their tables to another."""
