"""`workbench.optimize`. What loads a saved result imports neither torch nor pandas."""
