"""What counts as a secret, and how it is hidden."""

# ruff: noqa: SIM905 - A list of names is easier to read as one line.

import json
import os
import urllib.parse

import pytest

from undeterred.journal import jobs
from undeterred.system import masking
from undeterred.system.masking import MASK, Masker, remember, secrets_in, secrets_in_text
from undeterred.system.secret_detection import is_credential_file, is_secret

RANDOM = "Zk3v9QpL7mXw2RtB8nYc4HdJ6sFg1AeU5oKi"
COMMIT = "9fceb02d0ae598e95dc970b74767f19372d61af8"
UUID = "123e4567-e89b-12d3-a456-426614174000"
TOKENS = [
    "hf_" + "aB" * 17,
    "sk-" + "proj-" + RANDOM,
    "sk-" + "argv-0123456789abcdef",
    "ghp" + "_" + RANDOM,
    "github" + "_pat_11AB_" + RANDOM,
    "glpat" + "-" + RANDOM[:20],
    "AKIA" + "QRSTUVWXYZ234567",
    "xox" + "b-1234567890-abcdefghij",
    "AIza" + RANDOM[:35],
    "eyJ" + "hbGciOiJIUzI1NiJ9.eyJ" + "zdWIiOiIxIn0." + RANDOM,
]


def test_ordinary_settings_are_kept():
    settings = {
        "pool_token": "cls",
        "readout_token": "mean-pool",
        "use_auth_token": "True",
        "trigger_token": "sks",
        "eos_token": "<|endoftext|>",
        "lang_token": "__eng_Latn__",
        "token": ["[MASK]", "Ġthe", "New York", "last_hidden_state"],
        "next_page_token": RANDOM,
        "max_tokens": 4096,
        "sig": "tanh",
        "forward_pass": "fused",
        "auth": "none",
        "secret_dim": 64,
        "secret": "",
        "ACCESS_TOKEN": "access_token",
        "sort_key": "created_at",
        "IMAGE_KEY": "pixel_values",
        "BEST_KEY": "val/top1",
        "wandb_key": "train/loss",
        "encoder_key": "efficientnet_b0",
        "cache_key": COMMIT,
        "api_key_env": "OPENAI_API_KEY",
        "api_key": ["OPENAI_API_KEY", "${oc.env:KEY}", "$KEY", "<your key>", "EMPTY"],
        "token_file": "/run/3f9a77b1c2d4e5f6/token",
        "credentials": "~/gcp/key.json",
        "revision": COMMIT,
        "run": UUID,
        "model": ["meta-llama/Llama-3-8B", "sk-learn-baseline-with-20-features", "hf_hub_download"],
        "data": [
            "abfss://container2024name@account/x",
            "hf://datasets/a/b@main",
            "http://h:80/a@b",
        ],
        "labels": {"password": 9288},
        "vocabulary": {"the": 1, "password": 128009, "cat": 3},
        "pred_token": ["state-of-the-art", "internationalization", "you're"],
        "secret_image": {"secret": "data/lena.png", "loss_secret": "1.2e-05"},
        "num_passwords": 100_000,
        "STATE_KEY": "model_state_dict_ema_v2",
        "hidden": ["api_key", "secret_key", "model_v2"],
        "name": ["xai-gradcam-resnet50imagenet1k", "oci://bucket2024imagenet@space/x"],
        "argv": ["--use_auth_token", "True", "--token", "cls", "--hf_token", "--lr", "0.1"],
    }
    assert secrets_in(settings) == set()
    assert Masker({}).value(settings) == settings
    for text in (repr(settings), json.dumps(settings, indent=2)):
        assert secrets_in_text(text) == set()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(
            (name, "abc")
            for name in "password hf_token apiKey client_secret db.pass PGPASSWORD".split()
        ),
        *(
            (name, "hunter2")
            for name in "token --pass openai_key wandb.key MY_TOKEN FOO_KEY".split()
        ),
        *(
            (name, RANDOM)
            for name in "sig acme_key HF_TOKEN_2 api_keys.acme use_auth_token".split()
        ),
        *(("anything", token) for token in TOKENS),
        ("acme_key", UUID),
        ("MY_TOKEN", "super_secret_value"),
        ("acme_token", "correct-horse-battery"),
        ("auth", "me:hunter2"),
        ("--pass", "blue-horse"),
        ("MY_TOKEN", "blue-horse"),
        ("slack_webhook", "https://hooks.example.invalid/a"),
    ],
)
def test_a_secret_is_known_by_its_name_and_value(name, value):
    assert is_secret(name, value)
    assert Masker({}).value({name: value}) == {name: MASK}


@pytest.mark.parametrize(
    "text",
    [
        "Namespace(lr=0.1, password='«admin»', user='admin')",
        "{'lr': 0.1, 'access_token': '«abc»'}",
        '{"a":{"apiKey":"«a\\"bc»"}}',
        'info: "{\\"password\\": \\"«abc»\\"}"',
        '+API_KEY: Optional[str] = "«abc»"',
        'os.environ["HF_TOKEN"] = "«abc»"',
        'os.getenv("API_KEY", "«abc»")',
        'parser.add_argument(\n    "--api-key", type=str,\n    default="«abc»")',
        'run(["x", "--password", "«abc»"])',
        "+WANDB_API_KEY=«abc»\r\n-export DB_PASSWORD=«p(a;ss»  # old",
        "db:\n  password:   «swordfish»\n  user: swordfish",
        "# mine\n[db]\npassword = «swordfish»\n",
        "python x.py --password «swordfish» --token=«abc123» +db.password=«hunter2» lr=1",
        "Using API key: «abc-123» for {'wandb': {'key': '«def-456»'}, 'by': {'key': 'ghi-789'}}",
        "a=1,api_key=«a-b»,password=«c-d»",
        "curl -H 'Authorization: «Bearer abc123»'",
        f"sent Bearer «{RANDOM}»",
        "postgresql://«me:p@ss/w»@db/x and redis://«:pw»@h",
        "host=db password=«hunter2» user=me",
        f"DefaultEndpointsProtocol=https;AccountKey=«{RANDOM}==»;Suffix=x",
        "https://h/f?X-Amz-Date=1&X-Amz-Signature=«abc»&key=1&sig=«a%2Fb»",
        "POST https://hooks.slack" + ".com/services/«T000/B000/abcdefgh» failed",
        "-----BEGIN RSA PRIVATE" + f" KEY-----\n+«{RANDOM}»\n+«{RANDOM[::-1]}»\n+-----END RSA",
        '"-----BEGIN PRIVATE' + f' KEY-----\\n«{RANDOM}»\\n-----END PRIVATE KEY-----\\n"',
        *(f"login('«{token}»')" for token in TOKENS),
        'API_KEY: Final = "«abc»"\nTOKEN = (\n  "«abc-12»"\n)\nPASSWORD = """«abc»"""',
        'api_key: str = field(default="«abc»"); password: str = typer.Option("«def»", "-p")',
        'flags.DEFINE_string("api_key", "«abc»", "Help"); cfg.get("password", "«def»")',
        'api_key = os.getenv("A") or "«abc»"; get(url, auth=("me", "«hunter2»"))',
        f"| api_key | «{RANDOM}» |\nhf_token ..... «{RANDOM}»\nYour API key is «{RANDOM}»",
        f"- name: API_KEY\n  value: «{RANDOM}»\n[('hf_token', '«{RANDOM}»')]",
        f"!wandb login --relogin «{COMMIT}»",
        "|name|value|\n|-|-|\n|api_key|«hush-12»|\n|password|strength-2|",
        "+wandb:\n+  log:\n+    every: 1\n+  key: «hush-12»\n+by:\n+  key: col-12",
        "{'wandb': {'project': 'p', 'key': '«hush-12»'}}",
        # Code, help and prose have none.
        f"ask(api_key, 'gpt-3.5-turbo'); get(os.environ['HF_TOKEN'], '{COMMIT}')",
        f"First pass: loss=0.2\nPASS: tests/a.py::b\npass {COMMIT}\nHF_TOKEN: missing",
        f"acc_secret: 98.5% Token: 1234/50000\napi_key is not set at {COMMIT}",
        "secret = 1-mask\nself.secret = img1024\ntoken = a<b_1024\nf(secret=x**2)",
        "class Batch:\n    secret: torch.Tensor\n    token: jax.Array",
        'password = input("Password: "); api_key = ask_field("Your key: ")',
        'token = tokenizer(x); key = os.environ["HF_TOKEN"]; secret = img2; token = token2id[w]',
        "f(api_key=api_key, token=args.token, password=pw)\nAPI_KEY=config.key\nsecret = a+b",
        "    password: str\n    api_key: Optional[str]\n    hf_token: SecretStr = None",
        'print("password:", pw, "x"); input("Password: ") or "x"; "api_key=" + key + "&"',
        'f"Bearer {token}"; {"Authorization": f"Bearer {token}"}; f"https://u:{password}@h"',
        '["password", "username"]; {"password": 28712}; add_argument("--password", "-p")',
        "usage: x [--api_key API_KEY]. The --password option is needed.",
        "Invalid password: too short. Time per token: 12.5ms. Bearer authentication failed.",
        'if key.startswith("-----BEGIN PRIVATE KEY-----"):\n    load(SomeVeryLongClassName)',
    ],
)
def test_only_literals_in_text_are_masked(text):
    parts = text.replace("»", "«").split("«")
    written = "".join(parts)
    assert secrets_in_text(written) == set(parts[1::2])
    shown = Masker({}).text(written)
    assert shown == MASK.join(parts[::2])
    assert Masker({}).text(shown) == shown and secrets_in_text(shown) == set()


@pytest.mark.parametrize(
    "value",
    [
        ["--opts", "WANDB.API_KEY", RANDOM],
        {"env": [{"name": "API_KEY", "value": "hunter2"}]},
        {"secrets": {"wandb": "hunter2"}},
    ],
)
def test_a_secret_is_known_by_a_name_that_stands_beside_it(value):
    (secret,) = secrets_in(value)
    assert secret in (RANDOM, "hunter2")
    assert str(Masker({}).value(value)) == str(value).replace(secret, MASK)


def test_a_secret_is_hidden_in_every_spelling_once_it_is_seen():
    secret, masker = "p@ss w/\\'\"é-1", Masker({})
    assert masker.value({"note": f"is {secret}", "password": secret})["note"] == f"is {MASK}"
    assert masker.text(repr(secret)) == f"'{MASK}'"
    assert masker.text(json.dumps(secret)) == f'"{MASK}"'
    for quote in (urllib.parse.quote, urllib.parse.quote_plus):
        assert masker.text(quote(secret)) == MASK
    masker.text("Authorization: Bearer abc-123 at mysql://me:hunter%32@db")
    assert masker.text("abc-123 hunter2") == f"{MASK} {MASK}"
    assert masker.text("api_key='abc-123-and-more'") == f"api_key='{MASK}'"
    assert masker.text("\x1b[1mhunt\x1b[0mer2") == MASK
    assert masker.text("\x1b[1mplain\x1b[0m") == "\x1b[1mplain\x1b[0m"


def test_a_secret_that_is_a_word_is_hidden_only_at_its_own_place():
    masker = Masker({"POSTGRES_PASSWORD": "postgres"})
    text = "postgres is up, as user=postgres with password={}, |password|{}|"
    assert masker.text(text.format("postgres", "postgres")) == text.format(MASK, MASK)
    assert masker.lines(["postgres", "in postgres"]) == [MASK, "in postgres"]
    argv = ["--db", "postgres", "--password", "postgres", "+db.password=postgres"]
    assert masker.command(argv) == [*argv[:3], MASK, f"+db.password={MASK}"]


def test_default_maskers_share_what_they_learn_and_follow_the_environment(monkeypatch):
    monkeypatch.setenv("ACME_TOKEN", "first-1")
    masker, private = Masker(), Masker(known=["given-0"])
    text = "given-0 first-1 second-2 third-3 fourth-4"
    assert masker.text(text) == text.replace("first-1", MASK)
    os.environ["ACME_TOKEN"] = "second-2"
    Masker().value({"password": "third-3"})
    remember(["fourth-4"])
    assert masker.text(text).split() == ["given-0", *[MASK] * 4]
    assert private.text(text).split() == [MASK] * 5
    assert Masker({}).text(text) == text


def test_endless_signed_urls_are_each_masked_and_not_all_remembered():
    masker = Masker()
    for number in range(300):
        assert masker.text(f"https://h/f?sig={number:08}x") == f"https://h/f?sig={MASK}"
    assert len(masking.remembered()) <= 100
    assert masker.value({"password": "still-learnt", "a": "still-learnt"})["a"] == MASK


def test_data_loses_its_secrets_and_none_of_its_words():
    rows = {"token": "state-of-the-art", "n": 1234567890.5, "rows": [["1234567890", TOKENS[0]]]}
    rows |= {"secret": "Geheimnis", "api_key": "abc-123"}
    masked = Masker({}, known=["1234567890"]).data(json.dumps(rows).encode())
    assert json.loads(masked) == {**rows, "rows": [[MASK, MASK]], "api_key": MASK}


def test_data_loses_the_secrets_that_a_column_a_row_or_a_section_names():
    def data(a, b, c):
        rows = [[a, "dragon-123"], ["hf_token", b]]
        return {"columns": ["api_key", "password"], "rows": rows, "wandb": {"key": c}}

    masked = Masker({}).data(json.dumps(data("hush-1", "hush-2", "hush-3")).encode())
    assert json.loads(masked) == data(MASK, MASK, MASK)


def test_credential_files_are_known_by_their_path_or_their_start():
    private = (
        ".env a/.env.local prod.env .ssh/config .netrc .aws/credentials kaggle.json hf_token.txt"
    )
    ordinary = ".env.example tokenizer.json tokens.txt special_tokens_map.json secrets.py env/a.py"
    paths = f"{private} {ordinary}".split()
    assert [path for path in paths if is_credential_file(path, b"")] == private.split()
    assert is_credential_file("deploy", b"-----BEGIN OPENSSH PRIVATE" + b" KEY-----\n")
    assert is_credential_file("a.json", b'\xef\xbb\xbf{\r\n  "type": "service_account",')
    assert is_credential_file("db_password.txt", b"") and is_credential_file("secrets/a.txt", b"")
    assert is_credential_file("secrets/openai", b"hunter2-a\n")
    assert not is_credential_file("secrets/weights", b"\x80\x02}")
    assert not is_credential_file("ca.pem", b"-----BEGIN CERTIFICATE-----\n")


def test_jobs_match_across_releases_that_mask_differently_but_not_across_settings():
    older = {
        "pool_token": MASK,
        "openai_key": "abc123",
        "url": [f"s3://{MASK}@b/[x]"],
        "pin": 123456,
    }
    newer = {"pool_token": "cls", "openai_key": MASK, "url": ["s3://me@b/[x]"], "pin": MASK}
    assert list(jobs.changed(older, newer)) == []
    other = {"pool_token": "mean", "openai_key": None, "url": [f"s3://{MASK}@b/x"], "pin": ""}
    assert sorted(jobs.changed(newer, other)) == sorted(newer)
