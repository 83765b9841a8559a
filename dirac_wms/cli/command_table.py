"""The table of commands. Each is a function in `commands/` that takes a CommandLine."""

from typing import NamedTuple

from dirac_wms.core.errors import BadInput


class Command(NamedTuple):
    name: str
    module: str
    summary: str
    alias: str = ""

    @property
    def function(self) -> str:
        return self.name.replace(" ", "_").replace("-", "_")


SECTIONS = {
    "Run jobs": (
        Command("run", "run", "Run jobs on this machine, with no server to set up"),
        Command("check", "check", "Read and validate a JDL file, with no server"),
        Command("submit", "submit", "Send jobs to the server"),
        Command("extend", "extend", "Add events to a sample"),
        Command("wait", "progress", "Wait until jobs have ended"),
        Command("output", "output", "Fetch jobs' output", alias="get-output"),
    ),
    "Look at jobs": (
        Command("status", "progress", "Show jobs' states"),
        Command("jobs", "queries", "List jobs, newest first"),
        Command("history", "queries", "Show every state change", alias="logging-info"),
        Command("watch", "watch", "Print state changes as they happen"),
        Command("parameters", "queries", "Show where jobs ran and what they used"),
        Command("logs", "output", "Print a job's standard output, while it runs too", alias="peek"),
        Command("jdl", "queries", "Print a job's JDL"),
        Command("why", "why", "Say what keeps a job from running, or would"),
        Command("portal", "portal", "Print a one-time link to the web portal"),
        Command("queues", "queries", "List the grid queues that have jobs"),
    ),
    "Change jobs": (
        Command("kill", "changes", "Cancel jobs"),
        Command("hold", "changes", "Keep jobs from starting"),
        Command("release", "changes", "Let held jobs start"),
        Command("close", "changes", "End an open-ended campaign, and let its merge run"),
        Command("suspend", "live", "Stop running payloads, which keep their slots"),
        Command("resume", "live", "Let suspended payloads go on"),
        Command("delete", "changes", "Move jobs that have ended to the archive now"),
        Command("reschedule", "changes", "Run jobs that have ended again"),
        Command("modify", "changes", "Change resources, placement or priority"),
        Command("mend", "mend", "Give a job a mended program, for what failed or for all"),
    ),
    "Data": (
        Command("data put", "data", "Store files in the catalogue"),
        Command("data get", "data", "Fetch files from the catalogue"),
        Command("data ls", "data", "List files"),
        Command("data rm", "data", "Remove files or replicas"),
        Command("data meta", "data", "Show or change files' metadata"),
        Command("data derived", "redo", "List what was made from files, and what is stale"),
        Command("data replicas", "data", "Show where files are stored"),
        Command("data replicate", "data", "Copy files to another storage element"),
        Command("data register", "data", "Enter a file that is already on a storage element"),
        Command("data elements", "data", "List the storage elements"),
    ),
    "Look back": (
        Command("accounting", "accounting", "Report who used what"),
        Command("provenance", "provenance", "Trace a file back through the jobs that made it"),
        Command("replay", "provenance", "Run an attempt again on this machine"),
        Command("redo", "redo", "Redo what was made from files that have changed"),
        Command("remake", "provenance", "Make a lost file again"),
        Command("servers", "servers", "List the servers that share the database"),
        Command("audit", "audit", "List what operators have done"),
    ),
    "Sites": (
        Command("sites", "sites", "List the sites and their Computing Elements"),
        Command("sites ban", "sites", "Give a site no new job or pilot"),
        Command("sites drain", "sites", "Let a site finish its jobs and empty"),
        Command("sites allow", "sites", "Open a banned or drained site again"),
        Command("pilots", "pilots", "List pilots, newest first"),
        Command("pilots log", "startup", "Print a pilot's log"),
        Command("pilots files", "startup", "List the files that pilots fetch as they start"),
        Command("pilots publish", "startup", "Replace a set of those files"),
        Command("nodes", "policy", "List the worker nodes that are quarantined or have just failed jobs"),
        Command("nodes release", "policy", "End a node's quarantine now"),
    ),
    "Policy": (
        Command("policy", "policy", "Show which jobs may start where"),
        Command("policy set", "policy", "Change the collaboration's, a group's or a site's policy"),
        Command("shares", "shares", "Show groups' and owners' weights and use"),
        Command("shares set", "shares", "Change a group's or an owner's weight"),
        Command("limits", "shares", "Show the limits on running jobs and cores"),
        Command("limits set", "shares", "Change such a limit"),
    ),
    "Set up": (
        Command("serve", "daemons", "Start the server"),
        Command("agent", "daemons", "Start a site's agent"),
        Command("doctor", "doctor", "Try an agent's settings step by step, and say what fails"),
        Command("login", "access", "Save a server's address and your token"),
        Command("completion", "completion", "Print a completion script for bash, zsh or fish"),
        Command("delegate", "delegate", "Store a credential for those of your jobs that ask for it"),
        Command("quota", "quota", "Show how much your sandboxes take"),
        Command("token create", "access", "Make a token"),
        Command("token list", "access", "List tokens"),
        Command("token revoke", "access", "Revoke a token"),
        Command("token renew", "access", "Give a token a later expiry"),
        Command("token rotate", "access", "Give a token a new secret"),
        Command("users list", "users", "List users"),
        Command("users add", "users", "Add a user, and print their login string"),
        Command("users suspend", "users", "Stop a user's access, and have their jobs wait"),
        Command("users resume", "users", "End a suspension"),
        Command("users remove", "users", "Kill a user's jobs, and end their tokens and credentials"),
        Command("users group", "users", "Move a user to another group"),
        Command("users hand-over", "users", "Give a user's files and results to another"),
        Command("db backup", "database", "Save all that brings a server back, while it runs too"),
        Command("db restore", "database", "Bring a backup back"),
        Command("db resume", "database", "Let jobs and deletions go on after a restore"),
        Command("db upgrade", "database", "Bring the databases to this release's schema"),
        Command("db copy", "database", "Copy a database to another, such as SQLite to MySQL"),
    ),
}
COMMANDS = tuple(command for section in SECTIONS.values() for command in section)

_INTRODUCTION = """\
usage: dirac-wms COMMAND [ARGUMENTS]

A pilot-job workload manager: one queue in front of all your clusters."""
_CLOSING = """\
`dirac-wms COMMAND --help` has options and examples, and `dirac-wms --version` the version.
The server is DIRAC_WMS_URL with DIRAC_WMS_TOKEN, else the one that `login` saved.
Exit codes: 0 done, 1 a job failed or was killed, 2 refused, 3 unreachable or timed out."""


def find_command(words: list[str]) -> tuple[Command, list[str]]:
    """The command that `words` begin with, and its arguments."""
    for command in sorted(COMMANDS, key=lambda command: " " not in command.name):
        for name in filter(None, (command.name, command.alias)):
            parts = name.split()
            if words[: len(parts)] == parts:
                return command, words[len(parts) :]
    if members := _family(words[0]):
        choices = ", ".join(command.name.split()[1] for command in members)
        raise BadInput(f"`{words[0]}` needs one of: {choices}")
    import difflib

    names = {name.split()[0] for command in COMMANDS for name in (command.name, command.alias) if name}
    nearest = difflib.get_close_matches(words[0].lower(), names, n=1)
    hint = f"did you mean `{nearest[0]}`?" if nearest else "`dirac-wms --help` lists them"
    raise BadInput(f"unknown command {words[0][:100]!r}; {hint}")


def overview(family: str = "") -> str:
    """Help on every command, or on those whose first word is `family`.

    It is empty if there are none, or if `family` is a command itself and so has help of its own.
    """
    if family:
        members = () if any(command.name == family for command in COMMANDS) else _family(family)
        return f"usage: dirac-wms {family} ACTION [ARGUMENTS]\n\n{_listing(members)}" if members else ""
    sections = (f"{title}:\n{_listing(commands)}" for title, commands in SECTIONS.items())
    return "\n\n".join((_INTRODUCTION, *sections, _CLOSING))


def _family(word: str) -> tuple[Command, ...]:
    return tuple(command for command in COMMANDS if command.name.startswith(f"{word} "))


def _listing(commands: tuple[Command, ...]) -> str:
    return "\n".join(
        f"  {command.name:<16}{command.summary}" + (f" (also {command.alias})" if command.alias else "")
        for command in commands
    )
