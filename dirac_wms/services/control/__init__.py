"""What users ask of their jobs: kill, hold, release, reschedule, modify and suspend."""
