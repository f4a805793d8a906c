"""Decides which bodies are simulated: it detects writes, labels islands, and wakes, sleeps and quarantines them."""
