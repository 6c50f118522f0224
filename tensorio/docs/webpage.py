"""HTML pages that need no other file."""

from __future__ import annotations

import base64
import hashlib
from html import escape
from importlib.resources import files


def resource(name: str) -> str:
    return files("tensorio.docs").joinpath(name).read_text(encoding="utf-8")


def document(title: str, body: str, stylesheet: str, script: str = "") -> str:
    """A page whose policy lets it load nothing and run only `script`."""
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    program = f"<script>{script}</script>" if script else ""
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<meta http-equiv="Content-Security-Policy" '
        f"content=\"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'\">\n"
        f"<title>{escape(title)}</title>\n<style>\n{resource('theme.css')}{resource(stylesheet)}</style>\n"
        f"<body>\n{body}\n{program}</body>\n</html>\n"
    )
