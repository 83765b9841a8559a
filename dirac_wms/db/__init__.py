"""The Job DB: tables, transactions and migrations, on SQLite or MySQL."""
