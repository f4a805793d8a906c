"""Tools that check and time a simulation: fault reports, gradient checks and profiles."""
