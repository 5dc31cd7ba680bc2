"""Pulls and unpacks the images that sandboxes start from."""
