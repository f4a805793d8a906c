"""MJCF and URDF files. MuJoCo compiles them: it is optional, and is imported on use."""
