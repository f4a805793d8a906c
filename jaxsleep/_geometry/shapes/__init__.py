"""Describes each kind of shape in one module: the class that users see, and all that the algorithms need of it."""
