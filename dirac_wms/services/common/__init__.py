"""What every service uses: settings, background duties, notifications, caches and metrics."""
