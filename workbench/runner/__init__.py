"""Runs notebooks headless. It knows notebooks and run folders, and imports no study."""
