"""Settings for the CE of `real_system("htcondor-ce")`."""


def htcondor_ce_settings(system, **changes):
    """They reach it with its IDTOKEN, and with none of HTCondor's commands or configuration."""
    given = system.environment
    options = {
        "host": given["CE_HOST"],
        "token_file": given["CE_TOKEN_FILE"],
        "ca_folder": given["CE_CA_FOLDER"],
    }
    return {"type": "htcondor-ce", "options": options, **changes}
