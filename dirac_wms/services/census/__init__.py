"""Summaries of the live jobs, kept in the background, which make listing and counting them cheap."""
