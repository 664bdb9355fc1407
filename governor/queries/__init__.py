"""Finds, counts and groups stored runs, through the index that each store keeps."""
