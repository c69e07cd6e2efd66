"""Host-side verification of a candidate minimum, independent of how steps are computed."""
