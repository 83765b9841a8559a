"""A Jabber account that stays connected, for servers and agents. Only `link` needs slixmpp."""
