"""Finds faults in the checks of each update, records them as incidents, recovers, and explains them."""
