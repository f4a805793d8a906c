"""Moves the bodies that it is given through one step. It does not know that sleep exists.

The equations use h for the length of a substep, N for their number, V for the twists of bodies, M for their spatial
inertia, J for a contact Jacobian, λ for impulses, and K = J M⁻¹ Jᵀ for a Delassus block. `solve` defines the tables
that the kernels share.
"""
