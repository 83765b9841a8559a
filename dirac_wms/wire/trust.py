"""Whose payloads a CE runs unconfined. The agent, the server and the pilot all go by this."""

from collections.abc import Container

EVERYBODY = "*"


def is_trusted(owner: str, trusted_owners: Container[str]) -> bool:
    return owner in trusted_owners or EVERYBODY in trusted_owners
