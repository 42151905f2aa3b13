"""The default name of a stdio server. Arguments may hold secrets, so it shows only a script or a package."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import PurePath

_LAUNCHER = re.compile(
    r"python[\d.]*t?|node|npx|bunx?|deno|pnpm|yarn|tsx|uvx?|pipx|poetry|ruby|php|java|dotnet|(ba)?sh"
)
_LAUNCHER_WORDS = frozenset({"-m", "-u", "-y", "--yes", "-q", "-jar", "run", "exec", "dlx", "tool", "python"})
_SCRIPT_OR_PACKAGE = re.compile(r"(@[\w.-]+/)?\w[\w.-]*(@[\w.^~-]+)?")
_DIGEST_LENGTH = 4  # enough to tell servers apart, and too short to confirm a guessed secret


def derive_server_name(command: Sequence[str]) -> str:
    """Return a name such as "python server.py", with a digest if it omits part of the arguments."""
    program, *arguments = command
    words = [PurePath(program).name]
    omitted = [argument for argument in arguments if argument not in _LAUNCHER_WORDS]
    if omitted and _LAUNCHER.fullmatch(words[0]):
        subject = omitted[0] if omitted[0].startswith(("@", "-")) else PurePath(omitted[0]).name
        if "://" not in omitted[0] and _SCRIPT_OR_PACKAGE.fullmatch(subject):
            words.append(subject)
            omitted = omitted[subject == omitted[0] :]
    if omitted:
        words.append("#" + hashlib.sha256(b"\0".join(map(os.fsencode, arguments))).hexdigest()[:_DIGEST_LENGTH])
    return " ".join(words).encode(errors="replace").decode()
