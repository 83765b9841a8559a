"""The central services. They are plain blocking code, and the database is their only truth."""
