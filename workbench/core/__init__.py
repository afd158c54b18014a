"""The ground floor: what every study shares. It imports no study and no torch."""
