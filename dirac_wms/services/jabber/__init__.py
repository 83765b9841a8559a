"""What the server says over Jabber. The connection is the server process's, and none of this needs one."""
