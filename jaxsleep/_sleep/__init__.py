"""All that decides who is simulated: noticing writes, waking, islands, falling asleep, and quarantine."""
