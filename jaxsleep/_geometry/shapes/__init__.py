"""Defines each kind of shape in one module: its public class, and the `ShapeType` that the algorithms use."""
