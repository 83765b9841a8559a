"""Single sign-on: turns a configured issuer's JWT into a caller."""

from dirac_wms.services.auth.sign_on.verifier import SignOn

__all__ = ["SignOn"]
