"""No secret reaches any output."""

import pytest

from sotlab.utils.redaction import redact_text, redact_value
from tests.loggers.test_wandb import SILENT
from tests.support import FAST_OVERRIDES, write_lines

SECRET = "0123456789abcdef0123456789abcdef01234567"


def assert_no_leak(workspace, result, sources=()):
    assert SECRET not in result.stdout + result.stderr
    files = [path for path in workspace.path.rglob("*") if path.is_file() and path not in sources]
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []


def test_secrets_in_sweep_overrides_are_redacted(workspace):
    body = """
        def __init__(self, hf_token, options):
            assert len(hf_token) == len(options["password"]) == len(options["api_keys"][1]) == 40
            assert len(options["Authorization"]) == 47
    """
    workspace.write_stepping_plugin("mine", body)
    secrets = (
        f"+logger.settings.api_key={SECRET}",
        f"tracker.mine.hf_token='{SECRET}',{SECRET}",
        f"+tracker.mine.options={{password:{SECRET},api_keys:[1,{SECRET}],Authorization:Bearer {SECRET}}}",
        f"mirrors=[https://me:{SECRET}@127.0.0.1/data]",
    )
    result = workspace.run("-m", *workspace.write_videos(1), "tracker=mine", "logger=wandb", SILENT, *secrets)
    assert "Job 1: tracker.mine.hf_token=***\n" in result.stdout
    assert list(result.directory.glob("0/wandb/offline-run-*/*.wandb"))
    assert_no_leak(workspace, result)


def test_secrets_in_config_files_and_tracebacks_are_redacted(workspace):
    workspace.write_stepping_plugin(
        "mine", "def __init__(self, api_key): raise RuntimeError(f'{api_key} was rejected')"
    )
    named = write_lines(workspace.path / "plugins/named.yaml", "tracker: mine", f"api_key: '{SECRET}'")
    result = workspace.run_unchecked("-m", *workspace.write_videos(1), "tracker=named", *FAST_OVERRIDES)
    assert "*** was rejected" in (result.directory / "0/failures.log").read_text()
    assert_no_leak(workspace, result, [named])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("./track --api-key=s3cr3t-value --fast", "./track --api-key=*** --fast"),
        (
            "https://me:s3cr3t@host/a?access_token=0123456789abcdef&b=1",
            "https://***@host/a?access_token=***&b=1",
        ),
        ("{Authorization:Bearer abc123def456ghi}", "{Authorization:Bearer ***}"),
        ("api_keys=[first-one,'second'] openaiApiKey: plain", "api_keys=[***,'***'] openaiApiKey: ***"),
        ("my_key=a1b2c3d4e5f6g7h8 [--with,sk-a1b2c3d4e5f6g7h8i9j0k]", "my_key=*** [--with,***]"),
        *(
            (text, text)
            for text in ("hf://ostrack@v2", "{secret:[1,2]} secret=0.123456789", "key=model_state_dict_ema")
        ),
        *(
            (text, text)
            for text in ("special_token=learned_template_token", "Basic interpolation", "api_key=${oc.env:K}")
        ),
        ("{'password': 'two words'}", "{'password': '***'}"),
        (
            "cls_token=mean use_token=true token=5 key=value",
            "cls_token=mean use_token=true token=5 key=value",
        ),
    ],
)
def test_only_secrets_are_redacted(text, expected):
    assert redact_text(text) == expected


def test_nested_secrets_are_redacted():
    settings = {"logger": {"settings": {"api_key": "k"}}, "tokens": ["a"], "token": 3}
    assert redact_value(settings) == settings | {"logger": {"settings": {"api_key": "***"}}}
