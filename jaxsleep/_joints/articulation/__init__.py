"""Solves articulations in reduced coordinates by Featherstone's articulated-body algorithm (ABA).

The lanes of a chunk are articulations, and the chunks go over their *nodes* or their DOFs. A node is one joint with the
link behind it, if it has one. So every pass costs in proportion to the links, and is an ordinary pass of the solver.

All vectors lie along the axes of the world. Those of a node are taken at its link's centre of mass, and those of a DOF
at its *pivot*, the anchor of its joint, so that a light link far from the base loses no digits.
"""
