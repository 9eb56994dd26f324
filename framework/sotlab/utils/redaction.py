"""Redaction of API keys, tokens and passwords from all output."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any

REDACTED = "***"
VARIABLE_PREFIX = "SOTLAB_SECRET_"  # of the variables that hide command-line secrets from Hydra
SECRET_VARIABLES = re.compile(rf"{VARIABLE_PREFIX}\d+|WANDB_API_KEY|HF_TOKEN")
KEY_NAME = r"(?:api|access|secret|private|auth)[_-]?key"
SECRET_NAME = rf"(?:{KEY_NAME}|secret|passw(?:or)?d|credential|authorization)s?"
# A transformer has a `cls_token`, and a checkpoint a `state_key`, so these need a value that looks random.
AMBIGUOUS_NAME = r"(?:key|token)s?"
SETTING_NAME = re.compile(rf".*?(?:(?P<secret>{SECRET_NAME})|{AMBIGUOUS_NAME})", re.IGNORECASE)
RANDOM_TEXT = re.compile(r"(?=[a-z]*\d)[a-z\d]{16}|(?-i:(?=[a-z\d]*[A-Z])[a-zA-Z\d]{24})", re.IGNORECASE)
SECRET_IN_TEXT = re.compile(
    r"(?P<scheme>(?:\bBearer|\bBasic)\\? +(?=[\w.+/=-]{12})"
    r"|(?<![\w-])(?=(?:sk-|hf_|ghp_|wandb_v1_)[\w-]{20}))(?P<token>[\w.+/=-]+)"
    rf"""|(?P<name>(?:{SECRET_NAME}|{AMBIGUOUS_NAME})["']?\s*[=:]\s*)(?!["']?(?:Bearer|Basic)\b)"""
    r"""(?P<value>"[^"]*"|'[^']*'|\[[^][{}]*\]|[^\s,&\][{}"']+)"""
    r"""|(?P<protocol>://(?=[^\s/@:]*\\?:)|https?\\?://)(?P<user>[^\s/@"']+)(?=@)""",
    re.IGNORECASE,
)
NON_SECRET = re.compile(
    r"true|false|null|none|[-+]?(\d{0,7}|\d*\.\d*(e[-+]?\d+)?)|\*\*\*|\$.*oc\.env.*|\$\\?", re.IGNORECASE
)
MIN_SEARCHED_LENGTH = 6  # a shorter secret is too likely to be part of other text

_known_secrets: set[str] = set()


def is_secret(name: Any, value: Any) -> bool:
    """Return whether `value` is a secret, judging by the `name` of its setting."""
    match = SETTING_NAME.fullmatch(str(name))
    if not match or type(value) not in (str, int) or NON_SECRET.fullmatch(str(value)) or "${" in str(value):
        return False
    return bool(match["secret"] or RANDOM_TEXT.search(str(value)))


def replace_values(name: str, values: str, replace: Callable[[str], str]) -> str:
    """Return the comma-separated `values` of the setting `name` with `replace(secret)` for each secret."""

    def replace_item(match: re.Match[str]) -> str:
        quote = match[0][0] if match[0][0] in "'\"" else ""
        value = match[0].strip(quote)
        return f"{quote}{replace(value)}{quote}" if is_secret(name, value) else match[0]

    return re.sub(r""""[^"]*"|'[^']*'|[^\s,\][]+""", replace_item, values)


def replace_secrets(text: str, replace: Callable[[str], str]) -> str:
    """Return `text` with `replace(secret)` for each `api_key=secret`, bearer token and `://user:password@`."""

    def replace_match(match: re.Match[str]) -> str:
        if token := match["token"]:
            return match["scheme"] + replace(token) if re.search(r"\d|[a-z][A-Z]", token) else match[0]
        if user := match["user"]:
            return match[0] if NON_SECRET.fullmatch(user) else match["protocol"] + replace(user)
        values = replace_values(match["name"].rstrip("\"' =:"), match["value"], replace)
        return match["name"] + (replace_secrets(values, replace) if values == match["value"] else values)

    return SECRET_IN_TEXT.sub(replace_match, text)


def redact_text(text: str) -> str:
    """Return `text` without named secrets, and without those in the environment or seen by `redact_value`."""
    from_environment = {os.environ[name] for name in os.environ if SECRET_VARIABLES.fullmatch(name)}
    for secret in sorted(_known_secrets | from_environment, key=len, reverse=True):
        text = text.replace(secret, REDACTED) if len(secret) >= MIN_SEARCHED_LENGTH else text
    return replace_secrets(text, lambda _: REDACTED)


def redact_value(value: Any, name: Any = "") -> Any:
    """Return the `value` of the setting `name` without secrets at any depth. `redact_text` learns them."""
    if type(value) is dict:
        return {key: redact_value(item, key) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(redact_value(item, name) for item in value)
    if is_secret(name, value):
        return _register_secret(str(value))
    return replace_secrets(value, _register_secret) if isinstance(value, str) else value


def _register_secret(secret: str) -> str:
    _known_secrets.add(secret)
    return REDACTED
