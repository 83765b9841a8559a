"""The site agent, and the Computing Elements that it submits pilots to."""
