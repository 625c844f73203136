"""Scripts, traces and their archives as sources."""
