"""Loads MJCF and URDF files with MuJoCo's compiler, an optional dependency that is imported on first use."""
