"""The Job Monitoring Service: listings, searches, counts and events. It changes no job."""
