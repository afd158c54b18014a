"""Beam search with a learned guide: the policy that ships with the package."""
