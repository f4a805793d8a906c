"""Draws replays and plots of a run. Their dependencies are optional, and are imported on use."""
