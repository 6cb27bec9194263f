"""The connection between a launcher and its agent on another host: lines of JSON, over ssh's input and output.

    agent:    GREETING VERSION                      whatever a login script printed before it is skipped
    launcher: {"beat": SECONDS}                     give up on me if you hear nothing for this long
    launcher: {"ask": NAME, "arguments": {...}}     agent: {"answer": ...} or {"error": TEXT}
    launcher: {"start": ID, "order": {...}}
    launcher: {"input": BASE64}                     agent: {"wants_input": true}; an empty block ends the input
    launcher: {"stop": ID, "signal": N}
    agent:    {"id": ID, "stream": 0 or 1, "data": BASE64}
    agent:    {"id": ID, "reports": TEXT}
    agent:    {"id": ID, "status": N, "error": TEXT}, and last {"id": ID, "gone": REAPER_STATUS}

The command, its variables and the token travel here, and so are on no command line and pass through no shell.
"""

import json

GREETING = b"gradwire agent "
VERSION = b"2"
BLOCK_BYTES = 32 * 1024


def encode(**message: object) -> bytes:
    return json.dumps(message).encode() + b"\n"
