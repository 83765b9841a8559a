"""Keeps the last checkpoint of each job that makes them."""
