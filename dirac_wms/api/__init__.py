"""The network face of the services: one table of operations as JSON and XML-RPC, and the pilots' routes."""
