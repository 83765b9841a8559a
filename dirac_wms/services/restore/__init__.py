"""What a server does after its databases have been restored from a backup."""
