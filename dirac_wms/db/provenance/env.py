"""Alembic runs this file. The version has a table of its own, so that no Job DB is taken for this one."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], version_table="provenance_version")
context.run_migrations()
