"""The `gradwire` command. `commands` parses its arguments, and the other modules are subcommands.

Only `python -m gradwire` and the installed script import it. No secret is ever an argument, since other users can read
those.
"""
