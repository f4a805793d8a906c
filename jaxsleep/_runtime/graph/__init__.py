"""Union-find and colouring over lists of edges. Nothing here knows of physics."""
