"""Pilots as the server knows them: their starts and ends, leases, files and logs."""
