"""Who calls: tokens, sign-on, sessions, delegated credentials and the audit trail."""
