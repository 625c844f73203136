"""`fuseline.minify`."""
