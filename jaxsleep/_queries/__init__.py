"""Questions about the geometry of a state. They read the present poses, and wake nothing."""
