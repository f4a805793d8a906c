"""Reading and changing bodies between steps."""
