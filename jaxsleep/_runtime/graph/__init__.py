"""Provides union-find, edge colouring and spanning forests over lists of edges. It knows no physics."""
