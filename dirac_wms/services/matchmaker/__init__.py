"""The Match Maker: answers pilots' calls, gives them jobs, and applies their reports."""
