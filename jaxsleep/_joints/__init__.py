"""The mechanics of joints, shared by the solver and by edits."""
