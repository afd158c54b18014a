"""Drop-in replacements for the layers of PyG and DGL."""
