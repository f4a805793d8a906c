"""Simulates soft bodies: FEM forces, soft contacts, attachments, tearing, and the proxies of pieces."""
