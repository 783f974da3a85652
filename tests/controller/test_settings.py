import json

import pytest
from servers import Server, assert_one_line_error, run_paddock

from paddock.contract.errors import PaddockError
from paddock.controller.setting_definitions import group_up
from paddock.controller.setting_sources import from_environment, from_file, to_file, to_settings
from paddock.host.network.keys import read_keys

FILE = """\
# café
model: org/name
revision: 012

max_model_len: 4K
kv-cache-size: 2GiB
cpuset: [0-1, 4]
enable-prefix-caching: no
dtype: bfloat16
api-key: [one, two]
shutdown-timeout: 2min
served-model-name:
chat-template-kwargs: {enable_thinking: false}
"""
MEANT = group_up(
    {
        "model": "org/name",
        "revision": "012",
        "max_model_len": 4096,
        "kv_cache_size": 2 << 30,
        "cpuset": frozenset({0, 1, 4}),
        "enable_prefix_caching": False,
        "weights": "bf16",
        "api_key": ("one", "two"),
        "shutdown_timeout": 120,
        "chat_template_kwargs": {"enable_thinking": False},
    }
)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_however_it_was_saved(tmp_path, encoding, newline):
    (path := tmp_path / "a.yaml").write_text(FILE, encoding, newline=newline)
    given = from_file(path).shared
    assert to_settings(given) == MEANT
    path.write_text(to_file({name: one.text for name, one in given.items()}))
    assert to_settings(from_file(path).shared) == MEANT


@pytest.mark.parametrize(
    ("text", "looks_up"),
    [
        ("workers: 1", True),
        ("prompt-lookup: true", True),
        ("prompt-lookup: false", False),
        ("backend: torch", False),
        ("device: cuda", False),
        ("backend: torch\nprompt-lookup: true", True),
    ],
)
def test_prompt_lookup_is_on_where_it_changes_no_token(tmp_path, text, looks_up):
    (path := tmp_path / "a.yaml").write_text(text)
    assert to_settings(from_file(path).shared).engine.prompt_lookup is looks_up


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\nblok-size: 16", "line 2: 'blok-size' is not a setting; did you mean block-size?"),
        (b"port: 1\nhttp-port: 2", "line 2: http-port is set twice"),
        (b"workers: many", "line 1: workers: 'many' should be a valid integer"),
        (b"version: 2", "version 1 only"),
        (b"# caf\xe9", "not UTF-8 text"),
        (b"- workers", "must hold settings"),
        (b"api-key: secret: x", "line 1 is not valid YAML"),
        (b"model: !!python/object/apply:os.getpid []", "not valid YAML"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, content, cause):
    (path := tmp_path / "a.yaml").write_bytes(content)
    with pytest.raises(PaddockError) as raised:
        to_settings(from_file(path).shared)
    assert cause in str(raised.value)
    assert "secret" not in str(raised.value)


def test_what_kubernetes_injects_is_passed_over_and_a_slip_is_noticed():
    link, warnings = "tcp://10.0.0.1:80", []
    variables = {"PADDOCK_PORT": link, "PADDOCK_HTTP_PORT": link, "PADDOCK_PORT_80_TCP_PORT": "80"}
    variables |= {"PADDOCK_SERVICE_HOST": "10.0.0.1", "PADDOCK_SERVICE_PORT": "80"}
    variables |= {"PADDOCK_WORKERS": "2", "PADDOCK_BLOCKSIZE": "32", "PADDOCK_CORES": ""}
    assert to_settings(from_environment(variables, warnings.append)) == group_up({"workers": 2})
    assert warnings == ["PADDOCK_BLOCKSIZE is not a setting; did you mean PADDOCK_BLOCK_SIZE?"]


def test_flags_override_variables_which_override_the_file(tiny_model, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{{ greeting }} {{ messages[0].content }}")
    stored = {"block-size": 32, "max-model-len": 100, "served-model-name": "file"}
    stored |= {"chat-template": str(template), "chat-template-kwargs": {"greeting": "Hi"}}
    (path := tmp_path / "a.yaml").write_text(json.dumps(stored))
    env = {"PADDOCK_MAX_MODEL_LEN": "200", "PADDOCK_SERVED_MODEL_NAME": "variable"}
    with Server(tiny_model, "--config", path, "--served-model-name", "flag", env=env) as server:
        status, client = server.client.status(), server.client
        assert (status.workers[0].kv_cache.block_size, status.max_model_len) == (32, 200)
        assert status.model == "flag"
        chat = [{"role": "user", "content": "you"}]
        assert client.detokenize(client.tokenize(chat)) == "Hi you"
        own = client.tokenize(chat, chat_template_kwargs={"greeting": "Bye"})
        assert client.detokenize(own) == "Bye you"


def test_a_missing_model_and_a_failure_in_json():
    assert_one_line_error(run_paddock("serve"), "Missing argument 'MODEL'")
    result = run_paddock(
        "serve", "--model", "./nowhere", "--log-format", "json", "--port", 0, "--grpc-port", 0
    )
    assert (result.returncode, json.loads(result.stderr)["level"]) == (1, "critical")


@pytest.mark.parametrize("value", ["", "~", "null", '""', "[]", "[null]", "{}", "# later"])
@pytest.mark.parametrize("key", ["api-key", "api-key-file", "admin-key", "ssl-ca-certs"])
def test_a_guard_that_is_left_empty_is_an_error(tmp_path, key, value):
    (path := tmp_path / "a.yaml").write_text(f"{key}: {value}")
    with pytest.raises(PaddockError, match=f"line 1: {key}.* is empty"):
        to_settings(from_file(path).shared)
    variable = f"PADDOCK_{key.upper().replace('-', '_')}"
    with pytest.raises(PaddockError, match=f"{variable}: it is empty"):
        to_settings(from_environment({variable: ""}, print))


def test_a_comment_is_no_part_of_a_key(tmp_path):
    (path := tmp_path / "keys").write_text("sample-one  # web team\n\t# none\nsample#two\t#x\n")
    assert read_keys(path) == ["sample-one", "sample#two"]
    given = from_environment({"PADDOCK_API_KEY": "sample-one # web team"}, print)
    assert to_settings(given).listen.api_key == ("sample-one",)
