"""What lets several servers share one database: who is up, who has which duty, and their notifications."""
