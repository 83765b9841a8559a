"""Signs a browser in to the web portal."""

from dirac_wms.cli.command_line import CommandLine
from dirac_wms.cli.display.progress import connect
from dirac_wms.cli.display.text import note, print_json, printable, warn
from dirac_wms.cli.exit_codes import OK
from dirac_wms.client.credentials import login_path, save_privately


def portal(line: CommandLine) -> int:
    line.explain(
        "The link signs one browser in with your token's rights, within ten minutes.\n"
        "Your token itself never reaches the browser.",
        examples=["dirac-wms portal", "dirac-wms portal --open"],
    )
    line.add_argument("--open", action="store_true", help="also open it in this machine's browser")
    line.add_json()
    args = line.parse()
    with connect() as client:
        link, endpoint = client.session.call("createPortalLink"), client.session.connection.endpoint
    if len(endpoint.servers) == 1:
        # By the address that works from here, such as a tunnel's, and not the one that the server goes by.
        link = endpoint.url + link[link.rindex("/") :]
    if args.json:
        print_json({"url": link})
    else:
        print(printable(link), flush=True)
        note("It works once, within ten minutes.")
    if args.open and not _open_in_browser(link):
        warn("no browser could be started here: copy the link to one")
    return OK


def _open_in_browser(link: str) -> bool:
    """By way of a private file, since every account can read a browser's command line."""
    import html
    import webbrowser
    from pathlib import Path

    page = f'<!doctype html><meta http-equiv="refresh" content="0; url={html.escape(link)}">\n'
    try:
        path = save_privately(str(Path(login_path()).with_name("sign-in.html")), page)
    except OSError:
        return False
    return webbrowser.open(Path(path).as_uri())
