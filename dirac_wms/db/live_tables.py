"""Delegated credentials and rendezvous."""
