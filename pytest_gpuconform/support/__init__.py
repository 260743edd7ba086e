"""Generates the index of releases from their wheels, and lays it out for the support page."""
