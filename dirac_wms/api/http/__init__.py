"""One request's way in: its connection, its admission, its caller, its thread and its errors."""
