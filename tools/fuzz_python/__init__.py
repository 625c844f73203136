"""Runs random Python around tensors through `fuseline.compile`, and compares with eager."""
