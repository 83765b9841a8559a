"""The Job Receiver: checks submissions and stores them."""
