"""Defines the rules by which the friction of two surfaces combines."""

from jaxsleep._runtime.math import maximum, minimum, root

MIXES = {"geometric": lambda a, b: root(a * b), "max": maximum, "min": minimum}
RESISTANCES = "rolling_friction", "torsional_friction"  # these always mix by maximum
